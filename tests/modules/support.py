import explorer
from tests.support import error_of, only


def in_torch(module, *inputs):
    """The module's one output, from arrays or tensors."""
    import torch

    outputs = module.eval()(*(x if x is None else torch.as_tensor(x) for x in inputs))
    return (only(outputs) if isinstance(outputs, dict) else outputs).detach().double().numpy()


def module_of(forward, **members):
    """Return a module with this forward, and with these children, parameters and attributes."""
    import torch

    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def matching(module, *inputs, model=None, checkpoint=None, tolerance=1e-5):
    """Load ``model``, or else the module, and check that it gives the module's output."""
    ex = explorer.load(module if model is None else model, checkpoint, inputs=inputs, device="cpu")
    assert error_of(only(ex.run().outputs), in_torch(module, *inputs)) < tolerance
    return ex
