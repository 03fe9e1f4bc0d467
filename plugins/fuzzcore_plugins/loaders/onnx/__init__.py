"""ONNX files, converted to real torch modules, so that hooks and gradients work on them too."""

import fuzzcore


class OnnxFile(fuzzcore.Loader):
    """A network with one input. The file is data: no code in it is run."""

    form = "FILE.onnx"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".onnx")

    def load(self, source: str) -> fuzzcore.Model:
        from fuzzcore_plugins.loaders.onnx.convert import convert  # onnx is slow to import

        return convert(fuzzcore.existing_file(source, "model file"))
