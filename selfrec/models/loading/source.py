"""The user's own model, of which we run a twin: later changes to its modules do not reach ours."""

from typing import Any

from torch import Tensor

from selfrec.core.errors import UsageError
from selfrec.models.loading import adapters, bridging
from selfrec.models.users_hooks import hook_keys
from selfrec.models.weights import checksum


class Source:
    def __init__(self, network: Any, twin: Any) -> None:
        self._network = network
        joint, _ = bridging.split_weights(twin)
        shared = {_storage(weight) for weight in twin.parameters() if weight not in joint}
        # Those that the bridge split, or that took in an adapter. Edits of the rest reach the twin.
        self._copied = [w for w in network.parameters() if _storage(w) not in shared]
        self._then = self._state()

    def require_unchanged(self, name: str) -> None:
        if part := next((p for p, now in self._state().items() if now != self._then[p]), None):
            raise UsageError(
                f"The {part} of your model {name} changed after selfrec.load_model, whose copy "
                "cannot follow that. Pass your model itself, or call load_model on it again."
            )

    def _state(self) -> dict[str, Any]:
        modules = dict(self._network.named_modules())
        # An offloaded weight is a new object after every pass.
        weights = [w for w in self._network.parameters() if not w.is_meta]
        return {
            "adapters": adapters.switches(self._network),
            "hooks": hook_keys(modules),
            "layers": [
                (name, id(part), vars(part).get("forward")) for name, part in modules.items()
            ],
            "weights": ([(id(w), w.dtype, w.device) for w in weights], checksum(self._copied)),
        }


def _storage(weight: Tensor) -> int:
    return weight.untyped_storage().data_ptr()
