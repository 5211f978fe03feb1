"""From whatever a user calls a model to a `HookedModel`, or to the reason why it cannot be one."""

from selfrec.models.loading.devices import one_device, usable_device
from selfrec.models.loading.load import Loading, is_model, load_model

__all__ = ["Loading", "is_model", "load_model", "one_device", "usable_device"]
