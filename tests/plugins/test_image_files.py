"""Folders of images, and the files in them."""

import os
import struct
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

import fuzzcore
from fuzzcore.inputs.images import decode
from support import LENET, digits, findings_of, seeds_from, write

PHOTO = cv2.resize(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8), (32, 24))


def save(name, pixels=PHOTO, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(name, **options)


def only_image(folder="f", **settings):
    (image,) = seeds_from(folder, **settings).compact
    return image.transpose(1, 2, 0)


def model_with(names):
    return fuzzcore.Model(nn.Identity(), classes=names)


def test_a_folder_by_class_gives_the_campaign_of_the_same_arrays():
    x, y = (part[:100] for part in digits())
    order = np.argsort(y, kind="stable")
    for place, row in enumerate(order):
        save(f"f/{y[row]}/{place:03}.png", x[row])
    write("f/.DS_Store", ""), write("f/3/._000.png", ""), write("f/3/Thumbs.db", "")
    settings = {"radius": 9, "rng": 1, "samples": 300}
    fuzzcore.run(LENET, "f", corpus="c", **settings)
    fuzzcore.run(LENET, (x[order], y[order]), corpus="plain", **settings)
    assert findings_of("c") == findings_of("plain") != []
    finding = next(fuzzcore.open("c").findings())
    assert finding.seed_name == f"{finding.label}/{finding.seed_index:03}.png"


def test_numbered_folders_are_not_taken_in_text_order():
    for number in range(12):
        save(f"f/{number}/a.png")
    seeds = seeds_from("f")
    assert [int(name.partition("/")[0]) for name in seeds.names] == seeds.labels.tolist()
    assert seeds.names == sorted(seeds.names)


def test_folders_for_some_classes_are_matched_by_name(data):
    names = (data / "imagenet/class_names.txt").read_text().splitlines()
    for folder in ("Great_White_Shark", "goldfish", "toilet paper"):
        save(f"f/{folder}/a.png")
    assert seeds_from("f", model_with(names)).labels.tolist() == [2, 1, 999]
    assert seeds_from("f", classes=data / "imagenet/class_names.txt").labels.tolist() == [2, 1, 999]
    save("f/crane/a.png")
    with pytest.raises(fuzzcore.InputError, match="'crane' fits several classes: 134, 517"):
        seeds_from("f", model_with(names))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "\ufeffdog\r\nbird\r\n\r\nCat\r\n"),
        ("c.txt", "n02084071 dog, Canis\nn01503061 bird\nn02121808 house cat, cat\n"),
        ("c.json", '["dog", "bird", "cat"]'),
        ("c.json", '{"2": "cat", "0": "dog", "1": "bird"}'),
        ("c.json", '{"cat": 2, "dog": 0, "bird": 1}'),
        ("dog, bird,cat", None),
    ],
)
def test_classes_may_be_listed_in_text_in_json_or_inline(name, text):
    save("f/cat/a.png"), save("f/dog/a.png")
    if text:
        write(name, text)
    assert seeds_from("f", classes=name).labels.tolist() == [2, 0]


def test_unknown_class_names_are_refused_unless_every_class_has_a_folder(cli, refused):
    x, y = digits()
    for digit, name in enumerate("abc"):
        save(f"f/{name}/a.png", x[y == digit][0])
    refused(["run", LENET, "f", "-o", "c"], "name 3 of the model's 10 classes", "--classes")
    refused(["run", LENET, "f", "-o", "c", "--classes", "a,b,c"], "3 names, and the model 10")
    refused(["run", LENET, "f", "-o", "c", "--classes", "a,b,cc"], "'c' is not among", "'cc'")
    for digit, name in enumerate("abcdefghij"):
        save(f"f/{name}/a.png", x[y == digit][0])
    result = cli("run", LENET, "f", "-o", "c", "--samples", 20, "--radius", 5)
    assert "count in text order: a, b, c" in result.err
    finding = next(fuzzcore.open("c").findings())
    assert finding.symptom.endswith(f"({'abcdefghij'[finding.predicted]})")


def test_a_flat_folder_has_no_labels_and_may_have_any_file_names():
    names = ["B.JPG", "a.Png", "caf\u00e9 \u732b.bmp", os.fsdecode(b"\xff.tiff")]
    for name in names:
        save(f"f/{name}")
    seeds = seeds_from("f")
    assert (seeds.labels, seeds.names) == (None, [*names[:3], "\\xff.tiff"])
    save("f/cat/a.png")
    with pytest.raises(fuzzcore.InputError, match="in no class's folder"):
        seeds_from("f")


def test_colours_are_rgb_as_opencv_reads_them():
    Path("f").mkdir()
    cv2.imwrite("f/a.png", PHOTO[..., ::-1])
    np.testing.assert_array_equal(only_image(), PHOTO)


def test_alpha_is_laid_on_white():
    alpha = np.linspace(0, 255, 32).astype(np.uint8) * np.ones((24, 1), np.uint8)
    save("f/a.png", np.dstack([PHOTO, alpha]))
    share = alpha[..., None] / 255
    np.testing.assert_allclose(only_image(), PHOTO * share + 255 * (1 - share), atol=1)


def test_palette_and_cmyk_images_become_rgb():
    save("f/a.png", Image.fromarray(PHOTO).quantize(64))
    np.testing.assert_array_equal(only_image(), cv2.imread("f/a.png")[..., ::-1])
    save("g/a.tif", Image.fromarray(PHOTO).convert("CMYK"))
    np.testing.assert_array_equal(only_image("g"), PHOTO)


def test_sixteen_bits_are_kept_unless_other_images_have_eight():
    deep = PHOTO[..., 0].astype(np.uint16) * 16
    save("f/a.png", deep)
    np.testing.assert_allclose(only_image()[..., 0], deep / 65535, rtol=1e-6)
    cv2.imwrite("f/b.png", PHOTO[..., ::-1].astype(np.uint16) * 257)
    grey, colour = seeds_from("f").compact.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(grey, np.dstack([(deep / 257).round()] * 3))
    np.testing.assert_array_equal(colour, PHOTO)


@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_a_photo_is_turned_upright_as_opencv_does(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save("f/a.jpg", exif=exif, quality=98)
    np.testing.assert_allclose(only_image(), cv2.imread("f/a.jpg")[..., ::-1], atol=3)


def test_resizing_and_cropping_agree_with_pillow():
    save("f/a.png")
    photo, bilinear = Image.fromarray(PHOTO), Image.Resampling.BILINEAR
    np.testing.assert_allclose(only_image(size="10x20"), photo.resize((20, 10), bilinear), atol=1)
    middle = photo.resize((16, 12), bilinear).crop((3, 1, 13, 11))
    np.testing.assert_allclose(only_image(resize=12, crop=10), middle, atol=1)
    np.testing.assert_allclose(
        seeds_from(PHOTO[None], resize=12, crop=10).compact[0].transpose(1, 2, 0), middle, atol=1
    )
    with pytest.raises(fuzzcore.InputError, match="24x32, and smaller than the crop"):
        only_image(crop=30)


def test_mixed_sizes_take_the_models_size_and_channels_or_are_refused():
    save("f/a.png"), save("f/b.png", PHOTO[:9, :, 0])
    with pytest.raises(fuzzcore.InputError, match=r"a.png is 3x24x32, and f/b.png is 1x9x32"):
        seeds_from("f")
    declared = fuzzcore.Model(nn.Identity(), (24, 32, 1))
    grey = seeds_from("f", declared).compact
    assert grey.shape == (2, 1, 24, 32)
    np.testing.assert_allclose(grey[0, 0], cv2.cvtColor(PHOTO, cv2.COLOR_RGB2GRAY), atol=1)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_truncated_image_is_refused_only_if_it_is_chosen(name):
    save("f/0.png"), save(f"f/{name}", np.tile(PHOTO, (4, 4, 1)))
    Path("f", name).write_bytes((whole := Path("f", name).read_bytes())[: len(whole) // 2])
    with pytest.raises(fuzzcore.InputError, match=f"f/{name} is cut short"):
        seeds_from("f", size=8)
    assert len(seeds_from("f", max_seeds=1).compact) == 1


def test_sizes_beyond_the_limits_are_refused_from_their_headers():
    save("f/a.png")
    png = bytearray(Path("f/a.png").read_bytes())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("f/a.png").write_bytes(png)
    with pytest.raises(fuzzcore.InputError, match="60,000x60,000 pixels, and the limit"):
        seeds_from("f")
    for number in range(400):
        save(f"g/{number}.png", PHOTO[:2, :2])
    with pytest.raises(fuzzcore.InputError, match=r"would take 17\.9 GiB.*limit is 16"):
        seeds_from("g", size=4000)


def test_the_hosts_pixel_limit_and_warning_filters_neither_apply_nor_change(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    save("f/a.tif"), write("broken/a.png", "no image")
    warnings.simplefilter("error")
    filters = list(warnings.filters)
    np.testing.assert_array_equal(decode("f/a.tif").permute(1, 2, 0), PHOTO)
    with pytest.raises(fuzzcore.InputError, match="cannot be decoded"):
        decode("broken/a.png")
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (10, filters)


def test_threads_that_decode_at_once_restore_the_hosts_pixel_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    # The second thread starts while the first is decoding, and finishes after the first.
    monkeypatch.setattr(ImageOps, "exif_transpose", lambda image, **_: time.sleep(0.2))
    save("a.png")
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(decode, "a.png")
        time.sleep(0.1)
        second = threads.submit(decode, "a.png")
    assert torch.equal(first.result(), second.result())
    assert Image.MAX_IMAGE_PIXELS == 10


def test_a_link_to_a_parent_folder_is_not_followed():
    save("f/cat/a.png")
    Path("f/cat/again").symlink_to("..")
    assert seeds_from("f").names == ["cat/a.png"]


def test_loading_shows_progress(cli, monkeypatch):
    monkeypatch.setattr("fuzzcore.campaign.seeds._SECONDS_BEFORE_PROGRESS", 0)
    monkeypatch.setattr("fuzzcore.util.result._SECONDS_BETWEEN_UPDATES", 0)
    save("f/a.png", digits()[0][0]), save("f/b.png", digits()[0][1])
    assert "Reading images: 0 of 2" in cli("run", LENET, "f", "-o", "c", "--samples", 1).out


class Digits(torch.utils.data.Dataset):
    def __init__(self, item):
        self.item, self.pairs = item, list(zip(*(part[:40] for part in digits()), strict=True))

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        return self.item(*self.pairs[row])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Digits(lambda x, y: (x, y)).pairs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Digits(lambda x, y: (torch.tensor(x)[None] / 255, int(y))),
        lambda: Digits(lambda x, y: [Image.fromarray(x), torch.tensor(y), "more"]),
        lambda: Digits(lambda x, y: {"image": x[..., None], "label": str(y)}),
        lambda: torch.utils.data.TensorDataset(*(torch.tensor(part[:40]) for part in digits())),
        Stream,
    ],
)
def test_a_dataset_may_yield_tensors_images_or_dicts(make):
    seeds, (x, y) = seeds_from(make()), digits()
    np.testing.assert_array_equal(seeds.compact[:, 0], x[:40])
    np.testing.assert_array_equal(seeds.labels, y[:40])


def test_a_dataset_that_normalises_is_refused():
    with pytest.raises(fuzzcore.InputError, match="leave Normalize out"):
        seeds_from(Digits(lambda x, y: (torch.tensor(x) / 80 - 0.4, y)))
