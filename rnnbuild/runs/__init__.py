"""Run directories: writing one after training, and opening one to predict, evaluate and export."""
