"""From a trained model to answers: checkpoints, the batch loop and checks of the input."""
