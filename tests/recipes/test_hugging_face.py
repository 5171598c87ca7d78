from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from following import (
    DTYPES,
    FP16,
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

import spotweld

either_order = pytest.mark.parametrize("order", [0, 1], ids=["before", "after"])


@pytest.fixture
def accelerate():
    library = pytest.importorskip("accelerate")
    library.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield library
    library.state.AcceleratorState._reset_state(reset_partial_state=True)


@either_order
def test_accelerate(accelerate, order, device):
    def train():
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu", gradient_accumulation_steps=2)
        model, loader = Classifier().to(DTYPES[device]), DataLoader(labelled_images(32, DTYPES[device]), 8)
        before, optimizer = snapshot(model), torch.optim.SGD(model.parameters(), 0.1)
        names = follow("Accelerate", order, accelerator=accelerator, model=model, optimizer=optimizer, loader=loader)
        model, optimizer, losses = names["model"], names["optimizer"], []
        for x, labels in names["loader"]:
            with accelerator.accumulate(model):
                losses.append(F.cross_entropy(model(x), labels))
                accelerator.backward(losses[-1])
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state("state")
        saved = Classifier().to(DTYPES[device])
        accelerate.load_checkpoint_in_model(saved, "state/model.safetensors", strict=True)
        return progress(before, snapshot(saved)) | {"losses": losses}

    assert_close(*with_and_without(train, device), TOLERANCES[device])


@either_order
def test_the_trainer(accelerate, order, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.RegNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="x", hidden_act="silu", num_labels=4
    )

    def train():
        model = transformers.RegNetForImageClassification(config).to(DTYPES[device])
        # The Trainer drops the columns that are not in the forward's signature.
        rows = [{"pixel_values": x, "labels": y, "weight": 1} for x, y in labelled_images(32, DTYPES[device])]
        args = transformers.TrainingArguments(
            "run",
            num_train_epochs=1,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=16,
            optim="sgd",
            learning_rate=0.1,
            bf16=True,
            use_cpu=device == "cpu",
            report_to="none",
        )
        before, options = snapshot(model), {"args": args, "train_dataset": rows}
        names = follow("The transformers Trainer", order, transformers=transformers, model=model, options=options)
        logits = names["trainer"].predict(rows[:16]).predictions
        saved = type(model).from_pretrained(Path("run/checkpoint-2").resolve(), dtype=DTYPES[device])
        return progress(before, snapshot(saved)) | {"logits": logits}

    assert_close(*with_and_without(train, device), TOLERANCES[device])


def pipeline(device, dtype):
    diffusers = pytest.importorskip("diffusers")
    pytest.importorskip("transformers")
    small = {"block_out_channels": (32, 32), "layers_per_block": 1, "norm_num_groups": 4}
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DConditionModel(8, cross_attention_dim=16, **blocks, **small)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(**blocks, **small)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionPipeline(
        vae, None, None, unet, scheduler, None, None, requires_safety_checker=False
    )
    return pipe.to(device, dtype)


def test_a_pipeline(device):
    dtype, tolerance = (torch.float64, 1e-9) if device == "cpu" else (torch.float16, FP16)

    def generate():
        options = {"prompt_embeds": torch.randn(2, 4, 16), "guidance_scale": 1, "num_inference_steps": 2}
        names = follow("A diffusers pipeline", pipe=pipeline(device, dtype), options=options | {"output_type": "pt"})
        return {"images": names["images"] - 0.5}

    assert_close(*with_and_without(generate, device), tolerance)


def test_explaining_a_pipelines_decoder():
    pipe = pipeline("cpu", torch.float32)
    spotweld.fuse(pipe.vae)
    report = follow("A diffusers pipeline", 1, pipe=pipe, latents=torch.randn(1, 4, 8, 8))["report"]
    count = sum(isinstance(module, torch.nn.Conv2d) for module in pipe.vae.decoder.modules())
    assert str(report).startswith(f"{count} of {count} convolutions")
