"""A DataModule per dataset."""

from covnet import registry
from covnet.data.sets.cc_ccii import CCCCII
from covnet.data.sets.covid_ct import CovidCT
from covnet.data.sets.emphysema import Emphysema
from covnet.data.sets.folder import Folder
from covnet.data.sets.lesions import Lesions
from covnet.data.sets.masks import Masks
from covnet.data.sets.medseg import MedSeg
from covnet.data.sets.merged import Merged
from covnet.data.sets.mosmed import MosMed
from covnet.data.sets.phantoms import Phantoms
from covnet.data.sets.sars_cov_2 import SarsCov2

registry.add_built_in(
    "dataset",
    cc_ccii=CCCCII,
    covid_ct=CovidCT,
    emphysema=Emphysema,
    folder=Folder,
    lesions=Lesions,
    masks=Masks,
    medseg=MedSeg,
    merged=Merged,
    mosmed=MosMed,
    phantoms=Phantoms,
    sars_cov_2=SarsCov2,
)

__all__ = [
    "CCCCII",
    "CovidCT",
    "Emphysema",
    "Folder",
    "Lesions",
    "Masks",
    "MedSeg",
    "Merged",
    "MosMed",
    "Phantoms",
    "SarsCov2",
]
