"""Accuracy, speed and refusals of the built-in segmenter, beside the classical rules.

COVNET_DATA=data python -m benchmarks.segmenter --weights heldout.ckpt --overlays overlays

The shipped weights were trained on the test patients too, so `overlap` and `rules`
are only meaningful with the file that `scripts.train_segmenter --hold-out` writes.
"""

import argparse
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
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
from benchmarks.measure import markdown_table
from benchmarks.painted import healthy_slices, painted_chests
from benchmarks.stored import keep
from covnet.imaging import Scan, read_mask, read_scan, resize
from covnet.inference.runtime import Runtime
from covnet.pretrained import create_timm
from covnet.segmentation import (
    builtin_masker,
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
from covnet.segmentation.inference.weights_file import BUILTIN_WEIGHTS
from scripts.annotated import Annotated, read_images, read_volumes
from scripts.drawings import draw_head
from scripts.wrong_views import reformat

SECTIONS = {
    "overlap": ["test set", "lung Dice", "lesion Dice"],
    "rules": ["measure", "learned", "classical"],
    "unseen": ["measure", "result"],
    "hard": ["case", "result"],
    "speed": ["work", "ms a slice", "passes of ResNet50", "speed-up over lungmask"],
    "refusals": ["inputs", "number", "accepted by `unsuitable`", "accepted by `has_lungs`"],
}
"""Each table's headings."""
Rows = Iterator[list[object]]
# Slices, rows and columns of the DICOM series that hold stomach and bowel and no lung.
GUT = np.s_[23:27, 175:250, 110:390], np.s_[24:27, :175, :335], np.s_[27:, :275]


def dice(marked: Tensor, truth: Tensor) -> float:
    """Dice of two bool masks; 1 if both are empty."""
    sizes = int(marked.sum() + truth.sum())
    return 2 * int((marked & truth).sum()) / sizes if sizes else 1.0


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
    """Each of `SECTIONS` is a method that yields the rows of its table."""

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

    def overlap(self) -> Rows:
        """Dice on the test patients, and after changes to their images."""
        lung, lesion = zip(*(self._dice(v.slices, v.masks) for v in self.test_volumes), strict=True)
        yield ["Whole volumes of three new patients", listed(lung), listed(lesion)]
        for versions in zip(*map(changed, self.test_volumes), strict=True):
            means = np.mean([self._dice(*version[1:]) for version in versions], axis=0)
            yield [f"… {versions[0][0]}", *(f"{mean:.3f}" for mean in means)]
        means = np.mean([self._dice(i.slices, i.masks) for i in self.test_images], axis=0)
        yield ["The slices of `lesions/test`", *(f"{mean:.3f}" for mean in means)]

    def unseen(self) -> Rows:
        """Results on data that no weights have seen."""
        scores = []
        for file in sorted((self.data / "coronacases" / "images").iterdir()):
            scan = read_scan(file)
            truth = read_mask(file.parents[1] / "lesions" / file.name, scan) > 0
            scores.append(dice(self.masker.segment(scan.slices)[1], truth))
        yield ["Lesion Dice on the patients of `coronacases/`", listed(scores)]
        yield from self._healthy()
        yield from self._series()

    def _healthy(self) -> Rows:
        """False lesions in the normal patients of CC-CCII, each image segmented on its own."""
        patients = []
        for folder in sorted((self.data / "cc-ccii" / "normal").iterdir()):
            masks = (self.masker.segment(read_scan(file).slices) for file in image_files(folder))
            patients.append(np.array([[int(mask.sum()) for mask in pair] for pair in masks]))
        totals = np.stack([counts.sum(0) for counts in patients])
        for name, counts in (("patients", totals), ("slices", np.concatenate(patients))):
            over = counts[:, 1] > 0.005 * counts[:, 0]
            yield [
                f"Normal {name} of CC-CCII with over 0.5 % lesion",
                f"{over.sum()} of {len(over)}",
            ]

    def _series(self) -> Rows:
        """Marks outside the lungs of the DICOM series."""
        slices, hu = self.dicom.slices, self.dicom.hu
        assert hu is not None
        lungs, lesions = self.masker.segment(slices)
        outside = 0
        for lung, solid in zip(lungs.numpy(), (hu[:, 0] > -400).numpy(), strict=True):
            labels = ndimage.label(solid)[0]
            body = ndimage.binary_fill_holes(labels == np.bincount(labels[solid]).argmax())
            outside += int((lung & ~body).sum())
        gut, shares = sum(int(lungs[box].sum()) for box in GUT), involvement(lungs, lesions)
        yield ["`Lung_Dx-A0002`: lesion share; grade", f"{shares.lesion_share:.3f}; {shares.grade}"]
        yield ["… voxels marked outside the body; in the stomach and bowel", f"{outside}; {gut}"]

    def hard(self) -> Rows:
        """Painted cases and healthy slices. The shipped weights give the lungs to paint into."""
        assert self.dicom.hu is not None
        chest = np.s_[4:22:2, :, ::2, ::2]
        lungs = builtin_masker().segment(self.dicom.slices[chest])[0]
        yield from map(list, painted_chests(self.masker, self.dicom.hu[chest], lungs))
        yield from map(list, healthy_slices(self.masker, self.volumes))

    def speed(self) -> Rows:
        """Process time per 512² slice of a volume. Random weights do for the other networks."""
        from lungmask.resunet import UNet

        peer = UNet(n_classes=3, padding=True, depth=5, up_mode="upsample", batch_norm=True).eval()
        resnet = create_timm("resnet50", pretrained=False).eval()
        resnet.to(memory_format=torch.channels_last)
        slices, images = self.dicom.slices, torch.rand(8, 3, 224, 224)
        runtime = Runtime.choose("cpu")
        segment = partial(self.masker.segment, slices)
        jobs: dict[str, tuple[Callable[[], object], int]] = {
            "lungmask's network at 256², float32": (partial(peer, torch.rand(4, 1, 256, 256)), 4),
            "ResNet50 at 224², float32": (partial(resnet, images), len(images)),
            f"`segment`, as the command runs it here ({runtime.precision})": (
                runtime.inference()(segment),
                len(slices),
            ),
            "`segment`, float32": (segment, len(slices)),
            "`probabilities`, float32": (partial(self.masker.probabilities, slices[8:16]), 8),
            "`learned_lung_area`": (partial(learned_lung_area, slices, self.weights), len(slices)),
        }
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(5):
            for name, (job, count) in jobs.items():
                start = time.process_time()
                job()
                times[name].append((time.process_time() - start) / count)
        theirs, one_pass, *_ = medians = list(map(median, times.values()))
        for name, seconds in zip(jobs, medians, strict=True):
            yield [
                name,
                f"{1000 * seconds:.1f}",
                f"{seconds / one_pass:.2f}",
                f"{theirs / seconds:.1f}×",
            ]

    def rules(self) -> Rows:
        """Learned and classical lungs as open slices, as a region and as a blanked field."""
        learned = self._as_rule(
            lambda x: self.masker.probabilities(x)[:, :1] > 0.5,
            partial(learned_lung_area, weights=self.weights),
        )
        classical = self._as_rule(fuzzy_lungs, lung_area)
        yield from ([name, learned[name], classical[name]] for name in learned)

    def _as_rule(
        self, find: Callable[[Tensor], Tensor], area: Callable[[Tensor], Tensor]
    ) -> dict[str, object]:
        wrong = sum(
            int((is_open(area(v.slices)) != is_open(v.masks[:, 0].sum((1, 2)))).sum())
            for v in self.test_volumes
        )
        count = sum(len(volume.slices) for volume in self.test_volumes)
        cells: dict[str, object] = {f"Slices that are opened or closed wrongly, of {count}": wrong}
        for name, scans in (("Volumes", self.test_volumes), ("`lesions/test`", self.test_images)):
            rows = []
            for scan in scans:
                lungs = torch.cat([find(part) for part in scan.slices.split(8)])
                field, lesions = lung_field(lungs)[:, 0], scan.masks[:, 1]
                total = max(int(lesions.sum()), 1)
                missed = [int((lesions & ~mask).sum()) / total for mask in (lungs[:, 0], field)]
                rows.append([dice(lungs[:, 0], scan.masks[:, 0]), *missed])
            overlap, outside, visible = np.mean(rows, axis=0)
            cells[f"{name}: lung Dice"] = f"{overlap:.3f}"
            cells[f"{name}: lesion outside the lung mask"] = f"{100 * outside:.1f} %"
            cells[f"{name}: lesion that `lung_field` leaves visible"] = f"{100 * visible:.2f} %"
        return cells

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
        yield "abdomens", torch.cat([part[:: 1 + len(part) // 12] for part in below]).split(1)
        cuts = [reformat(rng, volume, 256)[None, :1] for volume in self.test_volumes * 20]
        for axis, indices in ((2, range(200, 380, 10)), (3, range(110, 200, 10))):
            cuts += [self.dicom.slices[:, 0].select(axis - 1, i)[None, None] for i in indices]
        yield "coronal and sagittal views", cuts
        yield "mediastinal window", ((hu + 160) / 400).clamp(0, 1).split(1)

    def refusals(self) -> Rows:
        """How many inputs of each kind `unsuitable` and `has_lungs` accept."""
        for name, scans in self._inputs():
            answers = np.array([(self._accepts(scan), has_lungs(scan)) for scan in scans])
            yield [name, len(answers), *answers.sum(0)]

    def draw(self, folder: Path) -> None:
        """Write the overlay of every volume."""
        folder.mkdir(parents=True, exist_ok=True)
        scans = {f"{n}_{volume.name}": volume.slices for n, volume in enumerate(self.volumes)}
        for name, slices in (scans | {"dicom": self.dicom.slices}).items():
            sheet = overlay(slices, *self.masker.segment(slices))
            Image.fromarray(sheet).save(folder / f"{name}.png")


def main() -> None:
    """Measure the chosen sections, on one thread."""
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
    benchmark = Benchmark(data, arguments.weights)
    with torch.no_grad():
        for section in arguments.sections:
            rows = getattr(benchmark, section)()
            keep(f"segmenter_{section}", markdown_table(SECTIONS[section], rows))
    if arguments.overlays:
        benchmark.draw(arguments.overlays)


if __name__ == "__main__":
    main()
