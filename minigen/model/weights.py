"""Weights: read from safetensors one tensor at a time, checked against the config, and wrapped as matrices."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from minigen import device
from minigen.errors import ModelError
from minigen.files import read_model_json

DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}


@dataclass
class Matrix:
    """A linear layer or an embedding table, [outputs, inputs], plain or quantized."""

    weight: mx.array
    bias: mx.array | None = None
    scales: Any = ()  # if quantized: each group's scale and, in affine mode, its offset
    packing: dict[str, Any] | None = None  # and its group_size, bits and mode

    def __call__(self, x: mx.array) -> mx.array:
        if self.packing is None:
            y = device.matmul(x, self.weight.T)
        elif device.dequantizes(rows=x.shape[0]):
            y = x @ mx.dequantize(self.weight, *self.scales, **self.packing).astype(x.dtype).T
        else:
            y = mx.quantized_matmul(x, self.weight, *self.scales, **self.packing)
        return y if self.bias is None else y + self.bias

    def rows(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        if self.packing is None:
            return self.weight[ids]
        scales = [scale[ids] for scale in self.scales]
        return mx.dequantize(self.weight[ids], *scales, **self.packing).astype(dtype)


class Checkpoint:
    """The tensors of a folder. Each is read when it is taken, so loading peaks one tensor above the final size."""

    def __init__(self, folder: Path, quantization: dict[str, Any], dtype: str | None) -> None:
        self.folder, self.quantization = folder, quantization
        self.tensors: dict[str, mx.array] = {}
        self.loaded_bytes = 0
        for path in _weight_files(folder):
            try:
                self.tensors.update(mx.load(str(path)))  # type: ignore[arg-type]
            except (RuntimeError, ValueError) as error:
                raise ModelError(f"{path} is missing, cut short or not a safetensors file: {error}") from error
        stored = self.tensors.get("model.norm.weight", mx.zeros(0)).dtype
        self.dtype = DTYPES[dtype] if dtype else stored

    def take(self, name: str, *shape: int, packed: bool = False) -> mx.array:
        tensor = self.tensors.pop(name, None)
        if tensor is None:
            raise ModelError(f"{self.folder} lacks the tensor {name}")
        if tensor.shape != shape:
            raise ModelError(f"{self.folder}: {name} has shape {tensor.shape}, but config.json implies {shape}")
        if mx.issubdtype(tensor.dtype, mx.floating):
            tensor = tensor.astype(self.dtype)
        elif not packed:
            raise ModelError(f"{self.folder}: {name} holds {tensor.dtype}, not floating-point numbers")
        mx.eval(tensor)  # now, so that the copy in the stored type is freed before the next is read
        self.loaded_bytes += tensor.nbytes
        return tensor

    def matrix(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
        bias = self.take(f"{name}.bias", outputs) if biased else None
        if f"{name}.scales" not in self.tensors:
            weight = self.take(f"{name}.weight", outputs, inputs)
            # Rearranging takes a second copy for a moment, too much for the vocabulary's large matrices.
            return Matrix(device.arranged(weight) if ".layers." in name else weight, bias)
        packing = self._packing(name, inputs)
        weight = self.take(f"{name}.weight", outputs, inputs * packing["bits"] // 32, packed=True)
        parts = ("scales", "biases") if packing["mode"] == "affine" else ("scales",)
        groups = inputs // packing["group_size"]
        scales: Any = tuple(self.take(f"{name}.{part}", outputs, groups, packed=True) for part in parts)
        try:
            mx.dequantize(weight, *scales, **packing)  # never evaluated: this only has MLX check the settings
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.folder}: {name} has an unsupported quantization: {error}") from error
        return Matrix(weight, bias, scales, packing)

    def check_all_taken(self) -> None:
        """A tensor that nothing uses means a feature that would be ignored."""
        unused = [name for name in self.tensors if not name.endswith("inv_freq") and not name.startswith("lm_head.")]
        if unused:
            raise ModelError(f"{self.folder} has the tensor {min(unused)}, which config.json does not account for")

    def _packing(self, name: str, inputs: int) -> dict[str, Any]:
        """The shapes tell the bits and the group size, whichever layers the config lists."""
        own = self.quantization.get(name)
        mode = (own if isinstance(own, dict) else self.quantization).get("mode", "affine")
        weight, scales = self.tensors.get(f"{name}.weight"), self.tensors[f"{name}.scales"]
        if weight is None or weight.ndim != 2 or scales.ndim != 2 or not 0 < scales.shape[1] <= inputs:
            raise ModelError(f"{self.folder}: {name}.weight or {name}.scales is missing or misshapen")
        mode = "affine" if f"{name}.biases" in self.tensors else mode
        return {"group_size": inputs // scales.shape[1], "bits": weight.shape[1] * 32 // inputs, "mode": mode}


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    homes = read_model_json(index, required=False).get("weight_map", {})
    if not isinstance(homes, dict):
        raise ModelError(f"{index}: weight_map must be an object")
    listed = sorted({folder / Path(str(name)).name for name in homes.values()})
    single = folder / "model.safetensors"
    if single.exists() and not (listed and all(path.exists() for path in listed)):
        return [single]  # conversions sometimes carry the original's index along
    if files := listed or sorted(folder.glob("model*.safetensors")):
        return files
    raise ModelError(f"{folder} has no model*.safetensors file")
