"""The outputs that an export must reproduce, computed by the Keras network."""

import tensorflow as tf

from rnnbuild.data.text.tokenizer import LINE_END_ID
from rnnbuild.layers.losses import compute_token_losses
from rnnbuild.layers.network import Encoded, Network
from rnnbuild.layers.pooling import get_last_step
from rnnbuild.spec.task import Activation, Decoder, TargetType


def decode_logits(network: Network, logits: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Return label indices if the task has a decoder, and otherwise the activation of `logits`."""
    task = network.config.task
    if network.crf is not None:
        return network.crf.decode_viterbi(logits, mask)
    if task.decoder is Decoder.ARGMAX:
        return tf.argmax(logits, axis=-1, output_type=tf.int32)
    if task.activation is Activation.SOFTMAX:
        return tf.nn.softmax(logits)
    return tf.sigmoid(logits) if task.activation is Activation.SIGMOID else logits


def compute_outputs(network: Network, inputs: tf.Tensor, lengths: tf.Tensor | None) -> tf.Tensor:
    """Return the numeric output of an export. For a language model, that is the distribution of the next token."""
    if network.config.task.target_type is TargetType.TOKEN:
        return _predict_next_token(network, network.encode(_prepend_line_end(inputs), None))
    encoded = network.encode(inputs, lengths)
    return decode_logits(network, network.decode(encoded), encoded.mask)


def name_outputs(network: Network, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
    """Return `outputs` as a SavedModel's signature does, with labels as strings."""
    task, labels = network.config.task, network.config.encoding.labels
    if task.decoder:
        return {task.output_name: tf.gather(labels, outputs)}
    if task.target_type is TargetType.LABEL:
        return {task.output_name: outputs, "label": tf.gather(labels, tf.argmax(outputs, axis=1))}
    return {task.output_name: outputs}


def compute_named_outputs(network: Network, inputs: tf.Tensor, lengths: tf.Tensor | None) -> dict[str, tf.Tensor]:
    """Return the outputs of a SavedModel's signature. The tag of a padded step is the empty string."""
    task = network.config.task
    if task.target_type is TargetType.TOKEN:
        return _score_texts(network, inputs)
    outputs = name_outputs(network, compute_outputs(network, inputs, lengths))
    if task.decoder and (lengths is not None or network.tokens):
        tags = outputs[task.output_name]
        mask = tf.not_equal(inputs, 0) if lengths is None else tf.sequence_mask(lengths, tf.shape(tags)[1])
        return {task.output_name: tf.where(mask, tags, "")}
    return outputs


def _score_texts(network: Network, ids: tf.Tensor) -> dict[str, tf.Tensor]:
    """Return the distribution of the next token, and the log-probability of each text as a complete line."""
    encoded = network.encode(_prepend_line_end(ids), None)
    targets = tf.pad(ids, [[0, 0], [0, 1]])
    targets = tf.where(tf.equal(targets, 0), LINE_END_ID, targets)
    losses = compute_token_losses(network.decode(encoded), targets)
    log_probability = -tf.reduce_sum(tf.where(encoded.mask, losses, 0.0), axis=1)
    return {"probabilities": _predict_next_token(network, encoded), "log_probability": log_probability}


def _predict_next_token(network: Network, encoded: Encoded) -> tf.Tensor:
    last_step = encoded._replace(hidden=get_last_step(encoded.hidden, encoded.mask, 1))
    return decode_logits(network, network.decode(last_step), None)


def _prepend_line_end(ids: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.fill((tf.shape(ids)[0], 1), LINE_END_ID), ids], axis=1)
