"""Renders a program as a TFLite flatbuffer. TensorFlow's converter is slower, and crashes on quantised loops."""
