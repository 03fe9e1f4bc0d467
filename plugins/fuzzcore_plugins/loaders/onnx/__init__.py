"""The ONNX loader. It converts a file to torch modules, so that hooks and gradients work."""

import fuzzcore


class OnnxFile(fuzzcore.Loader):
    """Loads an ONNX network that has one input. No code from the file is run."""

    form = "FILE.onnx"

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(".onnx")

    def load(self, source: str) -> fuzzcore.Model:
        from fuzzcore_plugins.loaders.onnx.convert import convert  # onnx is slow to import.

        return convert(fuzzcore.existing_file(source, "model file"))
