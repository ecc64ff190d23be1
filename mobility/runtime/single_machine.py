"""Ray Train on the embedded Ray. Import this only inside `open_ray_session`."""

from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.torch.config import TorchConfig, _setup_torch_process_group, _TorchBackend
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback


class _FileBackend(_TorchBackend):
    """torch's usual rendezvous listens on every interface, and asks DNS for the name of each worker's address."""

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        # Each restart gets a new file.
        self._directory = TemporaryDirectory(prefix="mobility-")
        group_options = {
            "backend": backend_config.backend,
            "world_size": len(worker_group),
            "init_method": f"file://{self._directory.name}/store",
            "timeout_s": backend_config.timeout_s,
        }
        ray.get(
            [
                worker_group.execute_single_async(rank, _setup_torch_process_group, world_rank=rank, **group_options)
                for rank in range(len(worker_group))
            ]
        )

    def on_shutdown(self, worker_group: Any, backend_config: TorchConfig) -> None:
        try:
            super().on_shutdown(worker_group, backend_config)
        finally:
            self._directory.cleanup()


@dataclass
class SingleMachineConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileBackend


class SingleMachineTrainer(TorchTrainer):
    """Omits Ray's placement group cleaner, which needs the dashboard. Without one, it delays a short run by 12 s."""

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]
