import pytest
import torch
import torch.nn.functional as F
from following import (
    DTYPES,
    TOLERANCES,
    Classifier,
    assert_close,
    follow,
    labelled_images,
    progress,
    snapshot,
    with_and_without,
)
from torch.utils.data import DataLoader


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_lightning(strategy, device, request):
    """Under DDP, Lightning swaps the module's forward for each step."""
    lightning = pytest.importorskip("pytorch_lightning")
    from pytorch_lightning.plugins.environments import LightningEnvironment

    if strategy == "ddp":
        request.getfixturevalue("one_rank")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Classifier().to(DTYPES[device])

        def forward(self, x):
            return self.network(x)

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", F.cross_entropy(self.network(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit():
        module, images = Module(), labelled_images(24, DTYPES[device])
        options = {"accelerator": device, "devices": 1, "strategy": strategy, "max_epochs": 1, "logger": False}
        options["plugins"] = LightningEnvironment()  # Look for no cluster.
        loaders = {"train_loader": DataLoader(images, 8), "val_loader": DataLoader(images[:8], 8)}
        before = snapshot(module)
        trainer = follow("Lightning", lightning=lightning, module=module, options=options, **loaders)["trainer"]
        saved = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
        return progress(before, snapshot(saved)) | {"loss": trainer.callback_metrics["loss"]}

    assert_close(*with_and_without(fit, device), TOLERANCES[device])
