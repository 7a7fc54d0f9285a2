"""The training script that a researcher would write for `vgg16_hu.yaml`, without covnet.

It has the recipe's model, rates, augmentation and batch size, and the precision that covnet would
choose. It imports nothing of covnet, and keeps the defaults of torch and timm.
"""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

BATCH = 32
Examples = Sequence[tuple[Path, int]]


class Slices(Dataset):
    """Images with their Hu moments and labels."""

    def __init__(self, examples: Examples, *, augment: bool) -> None:
        moves = [v2.RandomAffine(5, (0.02, 0.02), (0.95, 1.05)), v2.ColorJitter(0.05, 0.1)]
        steps = [v2.Resize((224, 224)), *moves * augment, v2.ToImage()]
        self.examples = examples
        self.transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])
        self.normalise = v2.Normalize(
            timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
        )

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, at: int) -> tuple[Tensor, Tensor, int]:
        file, label = self.examples[at]
        grey = self.transform(Image.open(file).convert("L"))
        hu = cv2.HuMoments(cv2.moments(grey[0].numpy()))[:, 0]
        logs = torch.tensor(np.sign(hu) * np.log10(np.abs(hu) + 1e-30), dtype=torch.float32)
        return self.normalise(grey.repeat(3, 1, 1)), logs, label


class Fused(nn.Module):
    """A backbone and Hu moments under the paper's head."""

    def __init__(self, backbone: str) -> None:
        super().__init__()
        self.cnn = timm.create_model(backbone, pretrained=True, num_classes=0)
        width = self.cnn.num_features
        if backbone == "vgg16":
            self.cnn = nn.Sequential(*self.cnn.features[:-1], nn.AvgPool2d(2), nn.Flatten())
            width = 512 * 7 * 7
        self.head = nn.Sequential(
            nn.BatchNorm1d(width + 7, affine=False),
            *(nn.Linear(width + 7, 100), nn.ReLU(), nn.Dropout(0.5), nn.Linear(100, 2)),
        )

    def forward(self, images: Tensor, hu: Tensor) -> Tensor:
        """Return the logits."""
        return self.head(torch.cat([self.cnn(images), hu], 1))


def epochs(
    backbone: str, train: Examples, val: Examples, device: torch.device, half: torch.dtype | None
) -> Iterator[tuple[float, float]]:
    """Train without end. Yield each epoch's slices a second and its validation accuracy."""
    torch.manual_seed(0)
    model, workers = Fused(backbone).to(device), 4 * (device.type == "cuda")
    groups = [{"params": model.cnn.parameters(), "lr": 1e-5}, {"params": model.head.parameters()}]
    optimizer = torch.optim.Adam(groups, 4e-4)
    autocast = torch.autocast(device.type, half, enabled=half is not None)
    loader = DataLoader(
        Slices(train, augment=True), BATCH, shuffle=True, drop_last=True, num_workers=workers
    )
    while True:
        model.train()
        started = time.perf_counter()
        for images, hu, labels in loader:
            optimizer.zero_grad()
            with autocast:
                logits = model(images.to(device), hu.to(device))
                loss = nn.functional.cross_entropy(logits, labels.to(device))
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
        speed, right = len(loader) * BATCH / (time.perf_counter() - started), 0
        model.eval()
        for images, hu, labels in DataLoader(Slices(val, augment=False), BATCH):
            with torch.no_grad(), autocast:
                right += (model(images.to(device), hu.to(device)).argmax(1).cpu() == labels).sum()
        yield speed, int(right) / len(val)
