import numpy as np
import torch

from covnet.segmentation import overlay


def masks(count, height, width):
    return torch.zeros(2, count, height, width, dtype=torch.bool)


def test_an_image_is_outlined_and_tinted():
    lungs, lesions = masks(1, 300, 200)
    lungs[:, 50:250, 50:150] = lesions[:, 100:120, 100:120] = True
    image = overlay(torch.full((1, 1, 300, 200), 100 / 255), lungs, lesions)
    assert (image.shape, image.dtype) == ((300, 200, 3), np.uint8)
    assert image[10, 10].tolist() == image[70, 70].tolist() == [100] * 3
    assert image[50, 100].argmax() == 2
    assert image[110, 110, 0] > 100 > image[110, 110, 2]


def test_a_sheet_shows_a_lesion_on_any_single_slice():
    for index in (5, 22, 23):
        lungs, lesions = masks(60, 64, 64)
        lungs[5:55, 10:60, 10:60] = lesions[index, 30:40, 30:40] = True
        sheet = overlay(torch.zeros(60, 1, 64, 64), lungs, lesions)
        assert sheet.shape == (3 * 256, 4 * 256, 3)
        assert (sheet[140::256, 140::256, 0] > 0).sum() == 1


def test_a_short_volume_without_masks_is_still_drawn():
    sheet = overlay(torch.ones(5, 1, 256, 256), *masks(5, 256, 256))
    assert sheet[128::256, 128::256, 0].tolist() == [[255] * 4, [255, 0, 0, 0]]
