"""Mistakes that a Triton kernel could have, and putting them into its source."""

import importlib
import inspect
from typing import NamedTuple

MODULES = ("pages", "weights", "softmax", "attention", "matmul", "rows")  # each after those that it imports


class PlantedError(NamedTuple):
    module: str
    right: str
    wrong: str
    found_in: str  # the name that the check gives the kernel
    is_small: bool = True


PLANTED_ERRORS = {
    "the key before a split's edge is dropped in decoding": PlantedError(
        "attention", "split * SPLIT + SPLIT, end)", "split * SPLIT + SPLIT - 1, end)", "attention"
    ),
    "the key before a split's edge is dropped in a chunk": PlantedError(
        "attention", "split_start + SPLIT, end_key)", "split_start + SPLIT - 1, end_key)", "attention"
    ),
    "the first key of one page is dropped": PlantedError(
        "softmax", "visible = (distance >= 0)", "visible = (position != 128)[None, :] & (distance >= 0)", "attention"
    ),
    "the scores are 3% too large": PlantedError(
        "softmax", "scores *= scale * LOG2_E", "scores *= scale * LOG2_E * 1.03", "attention"
    ),
    "the scales of 4-bit weights are 2% too large": PlantedError(
        "weights", "* group_scales[:, :, None]", "* group_scales[:, :, None] * (1.02 if BITS == 4 else 1)", "product"
    ),
    "the norm lacks its epsilon": PlantedError("rows", "/ WIDTH + eps)", "/ WIDTH + 1e-12)", "norm"),
    "the nibbles are in the wrong order": PlantedError(
        "weights", "(integers & 15, integers >> 4)", "(integers >> 4, integers & 15)", "product", is_small=False
    ),
}


def plant(monkeypatch, folder, *errors):
    """Replace every kernel with one that is built from source with these errors, until the test ends."""
    modules = {name: importlib.import_module(f"cachewall_backend.kernels.gpu.{name}") for name in MODULES}
    for name, module in modules.items():
        source = inspect.getsource(module)
        for error in errors:
            if error.module == name:
                assert source.count(error.right) == 1, error
                source = source.replace(error.right, error.wrong)
        path = folder / f"{name}.py"  # Triton reads a kernel's source from its file.
        path.write_text(source)
        changed = {"__name__": f"planted_{name}"}
        exec(compile(source, path, "exec"), changed)
        for attribute, value in changed.items():
            if hasattr(value, "arg_names"):  # as only a kernel has
                monkeypatch.setattr(module, attribute, value)
