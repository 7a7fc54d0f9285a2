"""Adapting a trained classifier to another hospital, with a few labelled patients from there."""
