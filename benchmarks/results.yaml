# The tables of docs/results/papers.md. results_page.py says how a cell's command is put together.
introduction: |
  # The papers' methods

  Each table names the commits that it was measured on. Where one is followed by "or earlier", its intervals and
  verdicts come from release 0.2.0, and not from [the methods of this version](../reference/statistics.md).

  This page repeats experiments of [five papers](../reference/recipes.md#the-papers-and-our-choices). The
  ResNeXt101 of one paper was not run, and three papers used data that we lack in part. There are three conclusions:

  1. **The papers' high accuracies come from their splits.** They split by slice, so the same patients
     are in the training and the test set. With such a split, VGG16 + HOG has an accuracy of 98 % on
     SARS-CoV-2. On new patients it has 83 %.
  2. **Hu moments, HOG and LBP add nothing measurable to a CNN.** Texture inside the lungs adds 2.5 points
     of accuracy to VGG16, which this set is too small to confirm. It has [clear gains](fusion.md) on
     other data.
  3. **Some published results were not reached.** The tree ensembles on COVID-CT stay far below the
     paper's accuracy, but we lack a part of its data and some of its weights.

  None of these recipes is meant for another hospital. The [flagship](hospitals.md) is.

  Each cell is accuracy / AUC by slice, with 95 % intervals over patients. In the columns "by patient",
  SARS-CoV-2 pools five folds of [inferred](../reference/patients.md) patients, and COVID-CT uses its official test set.
  Our copy of SARS-CoV-2 lacks one of the 2,482 slices.

  Under each table, "Commands" has a command for each of our columns, and the overrides for each row.
  `COVNET_DATA=data python -m benchmarks.results` runs those that are missing, and rewrites this page from
  `benchmarks/results.yaml`. You can stop it and continue later.
tables:
  - title: Do descriptors help VGG16?
    note: >
      SARS-CoV-2, by patient, with the frozen recipe. `benchmarks/variants/descriptors.yaml` lists the models. Values are
      means of three repeats, ± their standard deviation. The [guide](../guide/ablation.md) explains the table.
    ablate: >-
      ablate --config vgg16_hu.yaml --config frozen.yaml --model.optimizer.patience=3
      --variants=benchmarks/variants/descriptors.yaml --seeds=3
  - title: Hu moments beside a frozen CNN
    note: >
      SARS-CoV-2. The paper's split tests on 200 slices.
    columns: &five_folds
      ours, paper's split: train --data.protocol=published {}
      ours, by patient: crossval {}
    settings: --config vgg16_hu.yaml --config frozen.yaml
    rows:
      - name: VGG16 + Hu
        published: 93.0
      - name: VGG16
        settings: --model.branches.hu=null
        published: 92.5
      - name: VGG16 + Hu, lungs
        settings: --model.backbone.region=lungs --model.branches.hu.region=lungs
        published: 88.0
      - name: VGG16, lungs
        settings: --model.backbone.region=lungs --model.branches.hu=null
        published: 87.5
      - name: ResNet50 + Hu
        settings: --model.backbone.name=resnet50
        published: 73.5
      - name: ResNet50
        settings: --model.backbone.name=resnet50 --model.branches.hu=null
        published: 76.5
      - name: ResNet50 + Hu, lungs
        settings: --model.backbone.name=resnet50 --model.backbone.region=lungs --model.branches.hu.region=lungs
        published: 77.5
      - name: ResNet50, lungs
        settings: --model.backbone.name=resnet50 --model.backbone.region=lungs --model.branches.hu=null
        published: 79.5
  - title: Hu moments beside a CNN, end to end
    note: >
      SARS-CoV-2, on a GPU. Every run stopped by itself, after 11 to 42 epochs.
      The paper's reason for Hu moments is stability, and
      [they give none](fusion.md#stability).
    columns: *five_folds
    settings: --config vgg16_hu.yaml
    rows:
      - name: VGG16 + Hu
        published: 93.0
        gpu: true
      - name: small CNN + Hu
        settings: --model.backbone.name=small_cnn --model.head.hidden=[128]
        published: 90.5
        gpu: true
      - name: small CNN
        settings: --model.backbone.name=small_cnn --model.head.hidden=[128] --model.branches.hu=null
        published: 90.0
        gpu: true
  - title: Entropy selection and tree ensembles, on COVID-CT
    note: >
      **Not comparable**: the paper's copy had 1,016 slices, and the public one has 746. We use
      ResNet50 in place of ResNet101, and the ResNet18 U-Net in place of the paper's. The paper uses ten
      folds by slice, and our column for its split is one of them.
    columns: &official_part
      ours, paper's split: train --data.protocol=published {}
      ours, by patient: train {}
    settings: >-
      --config entropy_ensemble.yaml --model.segmenter=runs/results/unet
      --model.backbone.name=resnet50
    first: [train --config unet_resnet18.yaml --run_dir=runs/results/unet]
    rows:
      - name: handcrafted, adaboost
        settings: --model.backbone=null --model.branches.inception=null
        published: 92.03
      - name: handcrafted, bagging
        settings: --model.backbone=null --model.branches.inception=null --model.head.kind=bagging
        published: 89.52
      - name: handcrafted, rusboost
        settings: --model.backbone=null --model.branches.inception=null --model.head.kind=rusboost
        published: 98.97
      - name: fused, adaboost
        published: 98.52
      - name: fused, bagging
        settings: --model.head.kind=bagging
        published: 92.14
      - name: fused, rusboost
        settings: --model.head.kind=rusboost
        published: 88.61
  - title: Why the tree ensembles stay under their paper
    note: >
      These validation results try the likely causes, in five folds by slice. They are scored by patient, and use
      the built-in segmenter. An SVM does better than the trees, but no change of the head, the selection or the region
      comes near the paper's accuracy. The data differs too: the paper has 700 negative slices, the public set has 397,
      and the paper does not say where the others came from.
    ablate: >-
      ablate --config entropy_ensemble.yaml --model.segmenter=builtin --model.backbone.name=resnet50
      --data.protocol=published --test=false --variants=benchmarks/variants/trees.yaml
  - title: Entropy selection and tree ensembles, on MedSeg
    note: >
      These are the paper's own nine volumes, at 224². A slice is positive where its mask has a
      lesion. The networks are the same as above. The U-Net is trained on `lesions/`, which shares no
      patient with these volumes. One patient has most of the slices without a lesion. That leaves about one
      degree of freedom, so the intervals of the AUC say almost nothing.
    columns: *five_folds
    settings: >-
      --config entropy_ensemble.yaml --model.segmenter=runs/results/unet
      --model.backbone.name=resnet50 --config data/medseg.yaml
      --data.open_lungs=all --data.folds=4
    first: [train --config unet_resnet18.yaml --run_dir=runs/results/unet]
    rows:
      - name: handcrafted, adaboost
        settings: --model.backbone=null --model.branches.inception=null
        published: 86.3
      - name: handcrafted, bagging
        settings: --model.backbone=null --model.branches.inception=null --model.head.kind=bagging
        published: 96.8
      - name: handcrafted, rusboost
        settings: --model.backbone=null --model.branches.inception=null --model.head.kind=rusboost
        published: 98.17
      - name: fused, adaboost
        published: 99.09
      - name: fused, bagging
        settings: --model.head.kind=bagging
        published: 100
      - name: fused, rusboost
        settings: --model.head.kind=rusboost
        published: 96.8
  - title: Transfer learning
    note: >
      COVID-CT. The paper's split tests on 75 slices. ResNet50 has torchvision's first weights, as in
      the paper, and stopped by itself on a GPU after 29 and 20 epochs. We have not run ResNeXt101. The
      paper's text puts its own ResNet50 at five to ten errors in the 75 slices, and ours makes nine.
    columns: *official_part
    settings: --config resnext101.yaml
    rows:
      - name: ResNeXt101
        published: 97.81
        gpu: true
      - name: ResNet50
        settings: --model.backbone.name=resnet50.tv_in1k
        gpu: true
  - title: Other rates for transfer learning
    note: >
      The paper suggests that a lower rate would steady its curves. These short runs on a CPU have five epochs
      of two views each, and are scored on the 75 slices of the validation set. Neither a lower rate nor milder
      augmentation gains more than the noise, so the recipe keeps the paper's settings.
    columns:
      validation: train --data.protocol=published --test=false {}
    settings: >-
      --config resnext101.yaml --model.backbone.name=resnet50.tv_in1k --data.views=2 --trainer.max_epochs=5
      --model.optimizer.every=3
    rows:
      - name: the paper's rate and augmentation
      - name: a tenth of the rate for the backbone
        settings: --model.optimizer.pretrained_lr=0.001
      - name: mild augmentation
        settings: >-
          --model.augmentation.rotation=10 --model.augmentation.vertical_flip=0
          --model.augmentation.perspective=0 --model.augmentation.shear=0 --model.augmentation.auto=0
  - title: COV-CAF
    note: >
      SARS-CoV-2. The paper gives its handcrafted rows for MosMed's four grades only, so those
      results are **not comparable**. Norm-VGG16 is the first stage of the fused recipe, and trained for
      its 50 epochs on a GPU. The fused model stays three points under the paper's, which is within its
      interval.
    columns: *five_folds
    settings: --config cov_caf.yaml
    rows:
      - name: HOG
        settings: --model.backbone=null --model.pretrain=null --model.branches.daisy=null
        published: 79.9
      - name: DAISY
        settings: --model.backbone=null --model.pretrain=null --model.branches.hog=null
        published: 82.25
      - name: HOG + DAISY
        settings: --model.backbone=null --model.pretrain=null
        published: 85.57
      - name: Norm-VGG16
        stage: stage-cnn
        published: 96.39
        gpu: true
      - name: Norm-VGG16 + HOG + DAISY
        published: 97.59
        gpu: true
  - title: Why COV-CAF's fusion gains nothing here
    note: >
      The paper's gain from fusion is three of its 249 test slices, and our loss is two. Both are within the noise.
      These validation results try the likely causes, with a frozen VGG16 in the place of Norm-VGG16, which takes
      hours on a CPU. Less weight for the descriptors does not help, and the crop to the lungs does no measurable
      harm. So the recipe keeps both.
    ablate: >-
      ablate --config cov_caf.yaml --model.pretrain=null --model.backbone.name=vgg16 --model.backbone.pooling=avg
      --model.backbone.frozen=true --data.protocol=published --test=false
      --variants=benchmarks/variants/cov_caf.yaml
  - title: HOG beside frozen CNNs
    note: >
      SARS-CoV-2, without augmentation. **Not comparable**: the paper has three classes, merged
      from three datasets, and augments before it splits. Our
      [settings](../reference/recipes.md#vgg16_hog_svmyaml) were chosen without the test set.
    columns: *five_folds
    settings: --config vgg16_hog_svm.yaml
    rows:
      - name: HOG, SVM
        settings: --model.backbone=null
        published: 95.0
      - name: HOG, kNN
        settings: --model.backbone=null --model.head.kind=knn
        published: 97.8
      - name: VGG16 + HOG, SVM
        published: 99.4
      - name: VGG16 + HOG, kNN
        settings: --model.head.kind=knn
        published: 70.3
      - name: VGG16, SVM
        settings: --model.branches.hog=null
        published: 98.2
      - name: VGG16, kNN
        settings: --model.branches.hog=null --model.head.kind=knn
        published: 98.4
      - name: ResNet18 + HOG, SVM
        settings: --model.backbone.name=resnet18
        published: 92.6
      - name: ResNet18 + HOG, kNN
        settings: --model.backbone.name=resnet18 --model.head.kind=knn
        published: 86.7
      - name: ResNet18, SVM
        settings: --model.backbone.name=resnet18 --model.branches.hog=null
        published: 90.8
      - name: ResNet18, kNN
        settings: --model.backbone.name=resnet18 --model.branches.hog=null --model.head.kind=knn
        published: 96.3
      - name: ResNet50 + HOG, SVM
        settings: --model.backbone.name=resnet50
        published: 96.2
      - name: ResNet50 + HOG, kNN
        settings: --model.backbone.name=resnet50 --model.head.kind=knn
        published: 85.7
      - name: ResNet50, SVM
        settings: --model.backbone.name=resnet50 --model.branches.hog=null
        published: 95.8
      - name: ResNet50, kNN
        settings: --model.backbone.name=resnet50 --model.branches.hog=null --model.head.kind=knn
        published: 97.8
      - name: MobileNetV2 + HOG, SVM
        settings: --model.backbone.name=mobilenetv2_100
        published: 97.5
      - name: MobileNetV2 + HOG, kNN
        settings: --model.backbone.name=mobilenetv2_100 --model.head.kind=knn
        published: 71.5
      - name: MobileNetV2, SVM
        settings: --model.backbone.name=mobilenetv2_100 --model.branches.hog=null
        published: 97.4
      - name: MobileNetV2, kNN
        settings: --model.backbone.name=mobilenetv2_100 --model.branches.hog=null --model.head.kind=knn
        published: 96.3
  - title: HOG beside frozen CNNs, with three classes
    note: >
      CC-CCII: COVID-19, other pneumonia and normal lungs. The paper merges it with two more datasets
      and augments before it splits, so its accuracies are only roughly comparable.
    columns: *five_folds
    settings: --config vgg16_hog_svm.yaml --config data/cc_ccii.yaml
    rows:
      - name: HOG, SVM
        settings: --model.backbone=null
        published: 95.0
      - name: VGG16 + HOG, SVM
        published: 99.4
      - name: VGG16 + HOG, kNN
        settings: --model.head.kind=knn
        published: 70.3
      - name: VGG16, SVM
        settings: --model.branches.hog=null
        published: 98.2
