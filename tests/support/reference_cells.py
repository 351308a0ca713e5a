"""Each cell in plain NumPy, one example at a time, written from its published equations and the documented weights."""

import numpy as np


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


class ReferenceCell:
    """Each `step_<cell>` method returns the output, followed by the new states."""

    def __init__(self, cell, gates, units, weights, zoneout=0.0):
        self.run_step = getattr(self, f"step_{cell}")
        self.gates = gates
        self.units = units
        self.zoneout = zoneout
        self.weights = {name: value.astype(np.float64) for name, value in weights.items()}
        state_widths = {"lstm": [gates.get("projection", units), units], "every_operation": [units, 1]}
        self.state_widths = state_widths.get(cell, [units])

    def run_sequence(self, sequence):
        """Return the output of every step, and the final states."""
        states = [np.zeros(width) for width in self.state_widths]
        outputs = []
        for x in sequence:
            output, *states = self.run_step(x, *states)
            outputs.append(output)
        return np.array(outputs), states

    def apply_matrix(self, name, vector):
        """Return `vector` times the matrix `name`, with one row per gate."""
        if f"{name}_down" in self.weights:
            vector = vector @ self.weights[f"{name}_down"]
        return (vector @ self.weights[name]).reshape(-1, self.units)

    def get_gate_vector(self, name, gate_index):
        return self.weights[name].reshape(-1, self.units)[gate_index] if name in self.weights else 0

    def apply_layer_norm(self, logits, gate_index):
        if "gain" not in self.weights:
            return logits
        return (logits - logits.mean()) / np.sqrt(logits.var() + 1e-5) * self.get_gate_vector("gain", gate_index)

    def apply_norm_and_bias(self, logits, gate_index):
        return self.apply_layer_norm(logits, gate_index) + self.get_gate_vector("bias", gate_index)

    def apply_zoneout(self, old, new):
        return self.zoneout * old + (1 - self.zoneout) * new

    def step_rnn(self, x, h):
        sums = self.apply_matrix("kernel", x) + self.apply_matrix("recurrent_kernel", h)
        logits = self.apply_norm_and_bias(sums[0], 0)
        new_h = np.maximum(logits, 0) if self.gates.get("activation") == "relu" else np.tanh(logits)
        new_h = self.apply_zoneout(h, new_h)
        return new_h, new_h

    def step_gru(self, x, h):
        wx = self.apply_matrix("kernel", x)
        uh = self.apply_matrix("recurrent_kernel", h)
        z = sigmoid(self.apply_norm_and_bias(wx[0] + uh[0], 0))
        second_gate = self.apply_norm_and_bias(wx[1] + uh[1], 1)
        match self.gates.get("reset", "after"):
            case "after":
                n = self.apply_norm_and_bias(wx[2], 2) + sigmoid(second_gate) * self.apply_norm_and_bias(uh[2], 3)
            case "before":
                reset_term = self.apply_matrix("candidate_recurrent_kernel", sigmoid(second_gate) * h)[0]
                n = self.apply_norm_and_bias(wx[2] + reset_term, 2)
            case _:
                n = second_gate
        new_h = self.apply_zoneout(h, z * h + (1 - z) * np.tanh(n))
        return new_h, new_h

    def step_lstm(self, x, h, c):
        sums = self.apply_matrix("kernel", x) + self.apply_matrix("recurrent_kernel", h)
        *i, f, g, o = (self.apply_norm_and_bias(logits, gate_index) for gate_index, logits in enumerate(sums))
        f = sigmoid(f + self.weights.get("forget_peephole", 0) * c)
        i = sigmoid(i[0] + self.weights.get("input_peephole", 0) * c) if i else 1 - f
        new_c = f * c + i * np.tanh(g)
        new_h = sigmoid(o + self.weights.get("output_peephole", 0) * new_c) * np.tanh(new_c)
        if "projection" in self.weights:
            new_h = new_h @ self.weights["projection"]
        new_h = self.apply_zoneout(h, new_h)
        return new_h, new_h, self.apply_zoneout(c, new_c)

    def step_fastgrnn(self, x, h):
        sums = self.apply_matrix("kernel", x) + self.apply_matrix("recurrent_kernel", h)
        shared = self.apply_layer_norm(sums[0], 0)
        z = sigmoid(shared + self.get_gate_vector("bias", 0))
        n = np.tanh(shared + self.get_gate_vector("bias", 1))
        zeta = sigmoid(self.weights["zeta"])
        nu = sigmoid(self.weights["nu"])
        new_h = self.apply_zoneout(h, (zeta * (1 - z) + nu) * n + z * h)
        return new_h, new_h

    def step_minimal_gated(self, x, h):
        wx = self.apply_matrix("kernel", x)
        f = sigmoid(self.apply_norm_and_bias(wx[0] + self.apply_matrix("recurrent_kernel", h)[0], 0))
        n = np.tanh(self.apply_norm_and_bias(wx[1] + self.apply_matrix("candidate_recurrent_kernel", f * h)[0], 1))
        new_h = self.apply_zoneout(h, f * h + (1 - f) * n)
        return new_h, new_h

    def step_every_operation(self, x, total, count):
        wx = self.apply_matrix("kernel", x)
        value = np.tanh(self.apply_norm_and_bias(wx[0] + self.apply_matrix("recurrent_kernel", total)[0], 0))
        decay = np.exp(-np.maximum(self.weights["rate"] + self.apply_norm_and_bias(wx[2], 1), 0))
        total = self.apply_zoneout(total, decay * total + value)
        count = self.apply_zoneout(count, count / 2 + sigmoid(value @ self.weights["tally"]))
        return total / np.sqrt(1 + count**2), total, count
