"""The sizes of weights at which engines are compared: Ullage's setting, and the peers' GGUF type."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import BenchmarkError


@dataclass(frozen=True)
class Width:
    name: str
    quantization: str | None
    gguf_type: str

    @property
    def title(self) -> str:
        return f"{self.quantization or '16-bit'} against {self.gguf_type}"

    @property
    def ullage_flags(self) -> tuple[str, ...]:
        return ("--quantization", self.quantization) if self.quantization else ()

    def gguf_file(self, folder: Path, model: str) -> Path:
        file = folder / f"{Path(model).name}-{self.gguf_type.lower()}.gguf"
        if not file.is_file():
            raise BenchmarkError(f"{file} is missing. benchmarks/README.md says how to make it.")
        return file


WIDTHS = {
    width.name: width
    for width in (
        Width("int4", "int4", "Q4_0"),
        Width("int8", "int8", "Q8_0"),
        Width("16-bit", None, "F16"),
        # With bfloat16 instructions the peers round their activations too, and so do other work than in F16.
        Width("bf16", None, "BF16"),
    )
}
USUAL_WIDTHS = ["int4", "int8", "16-bit"]
