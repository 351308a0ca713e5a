from rnnbuild.graph import exp, relu, sigmoid, sqrt, tanh


def minimal_gated(cell, x):
    h = cell.state("h")
    f = sigmoid(cell.affine("forget", x, h, bias=1.0))
    n = tanh(cell.affine("candidate", x, f * h))
    return cell.update(h, f * h + (1 - f) * n)


def every_operation(cell, x):
    """Its output is not a state, its states differ in width, and one gate is unused."""
    total, count = cell.state("total"), cell.state("count", 1)
    value = tanh(cell.affine("value", x, total))
    cell.linear("unused", x)
    decay = exp(-relu(cell.weight("rate", 0.5) + cell.affine("speed", x)))
    new_total = cell.update(total, decay * total + value)
    new_count = cell.update(count, 0.5 * count + sigmoid(cell.project("tally", value, 1)))
    return new_total / sqrt(1 + new_count * new_count)


def delay_line(cell, x):
    """Its states are set to each other, to its input and to a constant, and its output is an old state."""
    near, far, last, started = cell.state("int"), cell.state("*/"), cell.state("x", x.width), cell.state("one", 1)
    cell.update(near, tanh(cell.affine("float", last, far)) * started)
    cell.update(far, near)
    cell.update(last, x)
    cell.update(started, sigmoid(cell.weight("??/", 2.0, width=1)))
    return far
