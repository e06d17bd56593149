"""What a module is made of, to tell whether it has been altered."""

import contextlib
from typing import Any


def outline_of(module: Any) -> dict[str, str]:
    """Describe each part by its class and its settings, with any code that a user attached."""
    return {path: _described(part) for path, part in module.named_modules()}


def _described(part: Any) -> str:
    code = *part._forward_pre_hooks.values(), *part._forward_hooks.values()
    code += (vars(part)["forward"],) if "forward" in vars(part) else ()
    packages = {str(getattr(each, "__module__", None)).partition(".")[0] for each in code}
    is_altered = bool(packages - {"transformers", "accelerate"})
    settings = ""
    with contextlib.suppress(Exception):  # A fault in it must not keep the model from loading.
        settings = part.extra_repr()
    return f"{type(part).__name__}({settings})" + " with other code" * is_altered
