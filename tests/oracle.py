"""The papers' formulas in float64 NumPy. It shares no code with the library.

Each function takes the gradients of all steps, and returns their updates.
"""

import numpy as np


def momenta(grads, b1=0.9, m=0.0):
    rows = []
    for g in np.asarray(grads, np.float64):
        m = b1 * m + (1 - b1) * g
        rows.append(m)
    return np.array(rows)


def peaks(grads, b2=0.999, v=0.0):
    rows = []
    for g in np.asarray(grads, np.float64):
        v = np.maximum(b2 * v, np.abs(g))
        rows.append(v)
    return np.array(rows)


def adamax(grads, learning_rate, b1=0.9, b2=0.999, eps=1e-8):
    correction = 1 - b1 ** np.arange(1, len(grads) + 1)
    ratio = momenta(grads, b1) / (peaks(grads, b2) + eps)
    return -learning_rate * (ratio.T / correction).T


def nesterov(grads, learning_rate, b1=0.9, b2=0.999, eps=1e-8):
    g, t = np.asarray(grads, np.float64), np.arange(1, len(grads) + 1)
    ahead = b1 * momenta(g, b1).T / (1 - b1 ** (t + 1)) + (1 - b1) * g.T / (1 - b1**t)
    return -learning_rate * ahead.T / (peaks(g, b2) + eps)


def cautious(grads, learning_rate, b1=0.9, caution=1.0, **others):
    factor = 1 + caution * np.sign(np.float64(grads)) * np.sign(momenta(grads, b1))
    return factor * adamax(grads, learning_rate, b1, **others)


def addsign(grads, learning_rate, b1=0.9, alpha=1.0, sign_decay=1.0):
    g = np.asarray(grads, np.float64)
    factor = alpha + sign_decay * np.sign(g) * np.sign(momenta(g, b1))
    return -learning_rate * factor * g


def powersign(grads, learning_rate, b1=0.9, base=np.e, sign_decay=1.0):
    g = np.asarray(grads, np.float64)
    factor = base ** (sign_decay * np.sign(g) * np.sign(momenta(g, b1)))
    return -learning_rate * factor * g
