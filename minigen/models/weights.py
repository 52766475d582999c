"""Weights: read from safetensors one tensor at a time, and checked against the config."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from minigen.core.errors import ModelError
from minigen.core.load import Json, read_json, read_tensors

DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
IMAGE_TOWER = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
TEXT_TOWER = re.compile(r"^(?:(model\.)language_model\.|language_model\.)")  # where a model for images keeps its text


@dataclass
class Matrix:
    """A linear layer or an embedding table, [outputs, inputs], or a stack of them. It is plain or quantized."""

    arrays: list[Any]  # the weight and, if it is quantized, each group's scale and in affine mode its offset
    packing: Json | None = None  # group_size, bits and mode

    def __call__(self, x: mx.array) -> mx.array:
        if self.packing:
            return mx.quantized_matmul(x, *self.arrays, **self.packing)
        return x @ self.arrays[0].T

    def gathered(self, x: mx.array, ids: mx.array, is_sorted: bool) -> mx.array:
        """The product of each of x's rows with the matrix of the stack that `ids` names."""
        if self.packing:
            options: dict[str, Any] = self.packing | {"rhs_indices": ids, "sorted_indices": is_sorted}
            return mx.gather_qmm(x, *self.arrays, **options)
        return mx.gather_mm(x, self.arrays[0].swapaxes(1, 2), rhs_indices=ids, sorted_indices=is_sorted)

    def unstacked(self) -> list["Matrix"]:
        parts = [list(arrays) for arrays in zip(*self.arrays)]
        mx.eval(parts)  # views, which copy nothing
        return [Matrix(arrays, self.packing) for arrays in parts]

    def rows(self, ids: mx.array) -> mx.array:
        chosen = [array[ids] for array in self.arrays]
        return mx.dequantize(*chosen, **self.packing) if self.packing else chosen[0]


class Checkpoint:
    """The tensors of a folder. Each is read when it is taken, so loading peaks one tensor above the final size."""

    def __init__(self, folder: Path, quantization: Json, dtype: str | None) -> None:
        self.folder, self.quantization = folder, quantization
        self.homes = _read_index(folder)
        tensors = read_tensors(_weight_files(folder, self.homes))
        self.tensors = {_usual_name(name): tensors[name] for name in tensors if not IMAGE_TOWER.match(name)}
        self.loaded_bytes = 0
        stored = self.tensors.get("model.norm.weight", mx.zeros(0)).dtype
        self.dtype = DTYPES[dtype] if dtype else stored

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors

    def take(self, name: str, *shape: int, packed: bool = False) -> mx.array:
        tensor = self.tensors.pop(name, None)
        if tensor is None:
            home = f", which its index puts in {self.homes[name]}" if name in self.homes else ""
            raise ModelError(f"{self.folder} lacks the tensor {name}{home}")
        if tensor.shape != shape:
            raise ModelError(f"{self.folder}: {name} has shape {tensor.shape}, but config.json implies {shape}")
        if mx.issubdtype(tensor.dtype, mx.floating):
            tensor = tensor.astype(self.dtype)
        elif not packed:
            raise ModelError(f"{self.folder}: {name} holds {tensor.dtype}, not floating-point numbers")
        mx.eval(tensor)  # now, so that the copy in the stored type is freed before the next is read
        self.loaded_bytes += tensor.nbytes
        return tensor

    def matrix(self, name: str, *shape: int) -> Matrix:
        *outputs, inputs = shape
        if f"{name}.scales" not in self.tensors:
            return Matrix([self.take(f"{name}.weight", *shape)])
        packing = self._packing(name, inputs)
        weight = self.take(f"{name}.weight", *outputs, inputs * packing["bits"] // 32, packed=True)
        parts = ("scales", "biases") if packing["mode"] == "affine" else ("scales",)
        groups = inputs // packing["group_size"]
        scales = [self.take(f"{name}.{part}", *outputs, groups, packed=True) for part in parts]
        matrix = Matrix([weight, *scales], packing)
        try:
            matrix.rows(mx.array([0]))  # never evaluated: this only has MLX check the settings
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.folder}: {name} has an unsupported quantization: {error}") from error
        return matrix

    def check_all_taken(self) -> None:
        """A tensor that nothing uses means a feature that would be ignored."""
        unused = [name for name in self.tensors if not name.endswith("inv_freq") and not name.startswith("lm_head.")]
        if unused:
            raise ModelError(f"{self.folder} has the tensor {min(unused)}, which config.json does not account for")

    def _packing(self, name: str, inputs: int) -> Json:
        """The shapes tell the bits and the group size, whichever layers the config lists."""
        own = self.quantization.get(name)
        mode = (own if isinstance(own, dict) else self.quantization).get("mode", "affine")
        weight, scales = self.tensors.get(f"{name}.weight"), self.tensors[f"{name}.scales"]
        if weight is None or weight.ndim < 2 or scales.ndim < 2 or not 0 < scales.shape[-1] <= inputs:
            raise ModelError(f"{self.folder}: {name}.weight or {name}.scales is missing or misshapen")
        mode = "affine" if f"{name}.biases" in self.tensors else mode
        return {"group_size": inputs // scales.shape[-1], "bits": weight.shape[-1] * 32 // inputs, "mode": mode}


def _usual_name(name: str) -> str:
    is_fused = name.endswith((".experts.gate_up_proj", ".experts.down_proj"))  # transformers 5 stacks experts so
    return TEXT_TOWER.sub(r"\1", f"{name}.weight" if is_fused else name)


def _read_index(folder: Path) -> Json:
    """For each tensor, the file that is said to hold it."""
    index = folder / "model.safetensors.index.json"
    homes = read_json(index).get("weight_map", {}) if index.exists() else {}
    if not isinstance(homes, dict):
        raise ModelError(f"{index}: weight_map must be an object")
    return homes


def _weight_files(folder: Path, homes: Json) -> list[Path]:
    """Conversions often carry the original's index along, so it counts only if all of its files exist."""
    listed = sorted({folder / Path(str(name)).name for name in homes.values()})
    if listed and all(path.exists() for path in listed):
        return listed
    if files := list(folder.glob("model.safetensors")) or sorted(folder.glob("model*.safetensors")):
        return files
    raise ModelError(f"{folder} has no model*.safetensors file")
