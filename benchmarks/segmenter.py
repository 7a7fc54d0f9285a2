"""Accuracy, speed and refusals of the built-in segmenter, beside the classical rules.

COVNET_DATA=data python -m benchmarks.segmenter --weights heldout.ckpt --overlays overlays

The shipped weights were trained on the test patients too, so `overlap`, `changes` and `rules`
are only meaningful with the file that `scripts.train_segmenter --hold-out` writes.
"""

import argparse
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from statistics import fmean, median

import cv2
import numpy as np
import skimage
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from benchmarks.masks import image_files
from benchmarks.measure import hardware
from covnet.imaging import Scan, read_mask, read_scan, resize
from covnet.pretrained import create_timm
from covnet.segmentation import (
    builtin_masker,
    fluid,
    fuzzy_lungs,
    has_lungs,
    involvement,
    is_open,
    learned_lung_area,
    lung_area,
    lung_box,
    lung_field,
    overlay,
    unsuitable,
)
from covnet.segmentation.weights import BUILTIN_WEIGHTS
from scripts.annotated import Annotated, read_images, read_volumes
from scripts.drawings import draw_head
from scripts.wrong_views import reformat

SECTIONS = ("overlap", "unseen", "changes", "healthy", "speed", "series", "rules", "refusals")
# Slices, rows and columns of the DICOM series that hold stomach and bowel and no lung.
GUT = np.s_[23:27, 175:250, 110:390], np.s_[24:27, :175, :335], np.s_[27:, :275]


def dice(found: Tensor, truth: Tensor) -> float:
    """Dice of two bool masks; 1 if both are empty."""
    sizes = int(found.sum() + truth.sum())
    return 2 * int((found & truth).sum()) / sizes if sizes else 1.0


def listed(values: Iterable[float]) -> str:
    """The mean of a few values, and each of them."""
    values = list(values)
    return f"{fmean(values):.3f} ({', '.join(f'{value:.3f}' for value in values)})"


def as_jpeg(slices: Tensor, side: int, quality: int) -> Tensor:
    """Shrink and compress slices, and return them at their former size."""
    decoded = []
    for image in (255 * resize(slices, (side, side))[:, 0]).round().byte().numpy():
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=quality)
        decoded.append(np.array(Image.open(file)))
    small = torch.from_numpy(np.stack(decoded))[:, None] / 255
    return resize(small, (slices.size(2), slices.size(3)))


def changed(volume: Annotated) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A volume's slices and masks as other hospitals might give them."""
    slices, masks = volume.slices, volume.masks
    rows, columns = lung_box(masks[:, 0], margin=0)
    noise = torch.randn(slices.shape, generator=torch.Generator().manual_seed(0))
    yield "128² JPEG of quality 75", as_jpeg(slices, 128, 75), masks
    yield "cropped to the lungs", slices[..., rows, columns], masks[..., rows, columns]
    yield "1.5 times the field of view", *(torch.nn.ZeroPad2d(56)(x) for x in (slices, masks))
    yield "a narrower window", ((slices - 0.2) / 0.65).clamp(0, 1), masks
    yield "half the contrast", slices / 2, masks
    yield "noise of 0.04", (slices + 0.04 * noise).clamp(0, 1), masks
    yield "hazy lungs", slices + 0.15 * masks[:, :1] * (0.88 - slices).clamp(min=0), masks


class Benchmark:
    """Each of `SECTIONS` is a method that prints its results."""

    def __init__(self, data: Path, weights: Path = BUILTIN_WEIGHTS) -> None:
        self.data, self.weights = data, weights
        self.masker = builtin_masker(weights)
        self.volumes = read_volumes(data)
        self.test_volumes = [volume for volume in self.volumes if volume.is_test]
        self.test_images = [image for image in read_images(data) if image.is_test]

    @cached_property
    def dicom(self) -> Scan:
        """The 512² series, which has a full stomach and a table."""
        return read_scan(self.data / "dicom")

    def _dice(self, slices: Tensor, masks: Tensor) -> tuple[float, float]:
        lungs, lesions = self.masker.segment(slices)
        return dice(lungs, masks[:, 0]), dice(lesions, masks[:, 1])

    def overlap(self) -> None:
        """Dice on the test patients."""
        lung, lesion = zip(*(self._dice(v.slices, v.masks) for v in self.test_volumes), strict=True)
        print(f"medseg, by patient: lung Dice {listed(lung)}, lesion Dice {listed(lesion)}")
        lung, lesion = zip(*(self._dice(i.slices, i.masks) for i in self.test_images), strict=True)
        print(f"lesions/test, by slice: lung Dice {fmean(lung):.3f}, lesion {fmean(lesion):.3f}")

    def unseen(self) -> None:
        """Lesion Dice on patients from a hospital that no weights have seen."""
        found = []
        for file in sorted((self.data / "coronacases" / "images").iterdir()):
            scan = read_scan(file)
            truth = read_mask(file.parents[1] / "lesions" / file.name, scan) > 0
            lungs, lesions = self.masker.segment(scan.slices)
            found.append(dice(lesions & ~fluid(scan.hu, lungs), truth))
        print(f"coronacases, by patient: lesion Dice {listed(found)}")

    def changes(self) -> None:
        """Dice on the test volumes after changes to their images."""
        for versions in zip(*map(changed, self.test_volumes), strict=True):
            lung, lesion = np.mean([self._dice(*version[1:]) for version in versions], axis=0)
            print(f"{versions[0][0]}: lung Dice {lung:.3f}, lesion Dice {lesion:.3f}")

    def healthy(self) -> None:
        """False lesions in the normal patients of CC-CCII, each image segmented on its own."""
        patients = []
        for folder in sorted((self.data / "cc-ccii" / "normal").iterdir()):
            masks = (self.masker.segment(read_scan(file).slices) for file in image_files(folder))
            patients.append(np.array([[int(mask.sum()) for mask in pair] for pair in masks]))
        totals = np.stack([counts.sum(0) for counts in patients])
        for name, counts in (("patients", totals), ("slices", np.concatenate(patients))):
            over = counts[:, 1] > 0.005 * counts[:, 0]
            print(f"normal {name} over 0.5 % lesion: {over.sum()} of {len(over)}")

    def speed(self) -> None:
        """Process time per 512² slice, in float32 passes of ResNet50 at 224²."""
        resnet = create_timm("resnet50", pretrained=False).eval()
        resnet.to(memory_format=torch.channels_last)
        slices, images = self.dicom.slices, torch.rand(8, 3, 224, 224)
        jobs: dict[str, tuple[Callable[[], object], int]] = {
            "ResNet50": (lambda: resnet(images), len(images)),
            "segment": (lambda: self.masker.segment(slices), len(slices)),
            "probabilities": (lambda: self.masker.probabilities(slices[8:16]), 8),
            "learned_lung_area": (lambda: learned_lung_area(slices, self.weights), len(slices)),
            "lung_area": (lambda: lung_area(slices), len(slices)),
        }
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(5):
            for name, (job, count) in jobs.items():
                start = time.process_time()
                job()
                times[name].append((time.process_time() - start) / count)
        for name, each in times.items():
            passes = median(each) / median(times["ResNet50"])
            print(f"{name}: {1000 * median(each):.1f} ms a slice, {passes:.2f} passes")

    def series(self) -> None:
        """Marks outside the lungs of the DICOM series."""
        slices, hu = self.dicom.slices, self.dicom.hu
        assert hu is not None
        assert self.dicom.spacing is not None
        lungs, lesions = self.masker.segment(slices)
        print(involvement(lungs, lesions, float(np.prod(self.dicom.spacing)) / 1000))
        outside = 0
        for lung, solid in zip(lungs.numpy(), (hu[:, 0] > -400).numpy(), strict=True):
            labels = ndimage.label(solid)[0]
            body = ndimage.binary_fill_holes(labels == np.bincount(labels[solid]).argmax())
            outside += int((lung & ~body).sum())
        gut = sum(int(lungs[box].sum()) for box in GUT)
        print(f"voxels marked outside the body: {outside}; in the stomach and bowel: {gut}")

    def rules(self) -> None:
        """Learned and classical lungs as open slices, as a region and as a blanked field."""
        finders: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
            "learned": (
                lambda x: self.masker.probabilities(x)[:, :1] > 0.5,
                lambda x: learned_lung_area(x, self.weights),
            ),
            "classical": (fuzzy_lungs, lung_area),
        }
        for rule, (find, area) in finders.items():
            wrong = sum(
                int((is_open(area(v.slices)) != is_open(v.masks[:, 0].sum((1, 2)))).sum())
                for v in self.test_volumes
            )
            count = sum(len(volume.slices) for volume in self.test_volumes)
            print(f"{rule}: {wrong} of {count} slices are opened or closed wrongly")
            for name, scans in (("medseg", self.test_volumes), ("lesions/test", self.test_images)):
                rows = []
                for scan in scans:
                    lungs = torch.cat([find(part) for part in scan.slices.split(8)])
                    shown = scan.masks[:, 0].any(2).any(1)
                    field, lesions = lung_field(lungs)[:, 0], scan.masks[:, 1]
                    total = max(int(lesions.sum()), 1)
                    missed = [int((lesions & ~mask).sum()) / total for mask in (lungs[:, 0], field)]
                    blanked = float(field[shown].float().mean())
                    rows.append([dice(lungs[:, 0], scan.masks[:, 0]), *missed, blanked])
                print(
                    "{}, {}: lung Dice {:.3f}; lesion outside the lungs {:.1%}, outside the field "
                    "{:.2%}; the field blanks {:.0%}".format(rule, name, *np.mean(rows, axis=0))
                )

    def _accepts(self, slices: Tensor) -> bool:
        return unsuitable(slices, self.weights) is None

    def _inputs(self) -> Iterator[tuple[str, Iterable[Tensor]]]:
        """Chest scans, then inputs that should be refused."""
        for name in ("sars-cov-2", "covid-ct", "cc-ccii", "lesions/test/images", "covid-ct-md"):
            yield name, (read_scan(file).slices for file in image_files(self.data / name))
        yield "volumes", [self.dicom.slices, *(volume.slices for volume in self.volumes)]
        yield from self.wrong_inputs()

    def wrong_inputs(self) -> Iterator[tuple[str, Iterable[Tensor]]]:
        """Images that are no axial chest CT in a lung window, by their kind."""
        rng, hu = np.random.default_rng(0), self.dicom.hu
        assert hu is not None
        samples = image_files(Path(skimage.__file__).with_name("data"))
        yield "scikit-image's samples", (read_scan(file).slices for file in samples)
        yield "noise", (torch.rand(1, 1, side, side) for side in range(32, 512, 24))
        yield "drawn heads", (torch.tensor(draw_head(rng, 256))[None, None] for _ in range(40))
        yield "slices of a head", read_scan(self.data / "not-chest/head.nii.gz").slices.split(1)
        below = [
            v.slices[int(v.masks[:, 0].any(2).any(1).nonzero().max()) + 1 :] for v in self.volumes
        ]
        yield "abdomens", torch.cat([each[:: 1 + len(each) // 12] for each in below]).split(1)
        cuts = [reformat(rng, volume, 256)[None, :1] for volume in self.test_volumes * 20]
        for axis, indices in ((2, range(200, 380, 10)), (3, range(110, 200, 10))):
            cuts += [self.dicom.slices[:, 0].select(axis - 1, i)[None, None] for i in indices]
        yield "coronal and sagittal views", cuts
        yield "mediastinal window", ((hu + 160) / 400).clamp(0, 1).split(1)

    def refusals(self) -> None:
        """How many inputs of each kind `unsuitable` and `has_lungs` accept."""
        for name, scans in self._inputs():
            answers = np.array([(self._accepts(scan), has_lungs(scan)) for scan in scans])
            learned, classical = answers.sum(0)
            print(f"{name}: of {len(answers)}, learned accepts {learned}, classical {classical}")

    def draw(self, folder: Path) -> None:
        """Write the overlay of every volume."""
        folder.mkdir(parents=True, exist_ok=True)
        scans = {f"{n}_{volume.name}": volume.slices for n, volume in enumerate(self.volumes)}
        for name, slices in (scans | {"dicom": self.dicom.slices}).items():
            sheet = overlay(slices, *self.masker.segment(slices))
            Image.fromarray(sheet).save(folder / f"{name}.png")


def main() -> None:
    """Print the chosen sections, on one thread."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, default=BUILTIN_WEIGHTS)
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--overlays", type=Path, help="a folder for the overlay of every volume")
    arguments = parser.parse_args()
    data = Path(os.environ.get("COVNET_DATA", "data"))
    if not (data / "medseg").is_dir():
        raise SystemExit(f"{data} lacks medseg/. Set COVNET_DATA.")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    torch.manual_seed(0)
    print(hardware())
    benchmark = Benchmark(data, arguments.weights)
    with torch.no_grad():
        for section in arguments.sections:
            print(f"\n## {section}", flush=True)
            getattr(benchmark, section)()
    if arguments.overlays:
        benchmark.draw(arguments.overlays)


if __name__ == "__main__":
    main()
