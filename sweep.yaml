# wandb sweep sweep.yaml, then wandb agent SWEEP_ID from this folder.
# Runs are ranked on validation, and --test=false keeps the test part unscored.
program: train.py
method: bayes
metric:
  name: val/best_loss
  goal: minimize
parameters:
  model.optimizer.lr:
    distribution: log_uniform_values
    min: 1.0e-5
    max: 1.0e-3
  model.optimizer.pretrained_lr:
    distribution: log_uniform_values
    min: 1.0e-6
    max: 1.0e-4
  model.head.dropout:
    values: [0.2, 0.5]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=vgg16_hu.yaml
  - --test=false
  - ${args}
