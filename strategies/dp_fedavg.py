"""DP-FedAvg (McMahan et al. 2018), for any client code."""

from typing import Literal

from fedpriv.errors import FedprivError
from fedpriv.experiment.files import DP_FEDAVG
from fedpriv.privacy.plan import Plan
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.strategies.fedavg import FedAvg
from fedpriv.strategies.layout import Arrays


class DPFedAvg(FedAvg):
    """Protects each whole client from everyone but the server.

    It draws each client with chance `clients_per_round / clients`, clips every update, and adds
    noise to their sum. The arguments are the `[privacy]` settings of the same names. `base`, a
    FedAvgM, FedAdam or FedProx, lends its server optimizer or its proximal term.
    """

    def __init__(
        self,
        *,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        clip_norm: float | None = None,
        clipping: Literal["fixed", "adaptive"] | None = None,
        clip_quantile: float | None = None,
        clip_learning_rate: float | None = None,
        count_noise_multiplier: float | None = None,
        clients_per_round: int | None = None,
        min_clients: int = 1,
        base: FedAvg | None = None,
    ) -> None:
        super().__init__(clients_per_round=clients_per_round, min_clients=min_clients)
        if base is not None and not (isinstance(base, FedAvg) and base.streams):
            raise FedprivError("base must be one of fedpriv's FedAvg, FedAvgM, FedAdam or FedProx.")
        self.settings = (base.settings if base else {}) | self.settings | DP_FEDAVG
        self._set(
            {
                "privacy.epsilon": epsilon,
                "privacy.noise_multiplier": noise_multiplier,
                "privacy.delta": delta,
                "privacy.clip_norm": clip_norm,
                "privacy.clipping": clipping,
                "privacy.clip_quantile": clip_quantile,
                "privacy.clip_learning_rate": clip_learning_rate,
                "privacy.count_noise_multiplier": count_noise_multiplier,
            }
        )

    def begin(self, dispatcher: Dispatcher, state: Arrays | None = None) -> None:
        if not self.streams:
            raise FedprivError(
                f"{type(self).__name__} overrides how DPFedAvg draws clients or reads their "
                "updates, which come without noise, so no ε could be claimed for it."
            )
        super().begin(dispatcher, state)

    @property
    def plan(self) -> Plan:
        """The plan of the last `start()`; its `epsilon` is what that run spends."""
        if self.dispatcher is None:
            raise FedprivError("The plan is made when the strategy starts.")
        return self.dispatcher.plan
