"""Each merge method as its paper or its description gives it, on whole float64 tensors.

A reference takes the base (or None), the models stacked on axis 0, and the parameters. Those of the random methods give
the expected value of one task vector's mask instead.
"""

import numpy as np
from numpy.linalg import norm


def weigh(weights, stack):
    return np.reshape(weights, (-1,) + (1,) * (stack.ndim - 1))


def interpolate_arc(first, second, t):
    angle = np.arccos(np.vdot(first, second) / norm(first) / norm(second))
    return (np.sin((1 - t) * angle) * first + np.sin(t * angle) * second) / np.sin(angle)


def step_towards_mean(point, units, weights):
    angles = [np.arccos(np.vdot(point, unit)) for unit in units]
    tangent = sum(w * a / np.sin(a) * (u - np.cos(a) * point) for w, a, u in zip(weights, angles, units, strict=True))
    return np.cos(norm(tangent)) * point + np.sin(norm(tangent)) * tangent / norm(tangent)


def average_on_sphere(vectors, weights, step_count):
    norms = np.array([norm(vector) for vector in vectors])
    units = vectors / weigh(norms, vectors)
    point = np.tensordot(weights, units, 1)
    point /= norm(point)
    for _ in range(step_count):
        point = step_towards_mean(point, units, weights)
    return point * (weights @ norms)


def keep_ranks(vector, first, count):
    """Zero all but `count` values, from the `first` largest magnitude on."""
    kept = np.argsort(-abs(vector), axis=None, kind="stable")[first : first + count]
    return vector * np.isin(np.arange(vector.size), kept).reshape(vector.shape)


def agrees(vectors):
    return np.sign(vectors) == np.where(vectors.sum(0) >= 0, 1, -1)


def add_task_vectors(base, vectors, parameters, elect=False):
    weights = weigh(parameters["weight"], vectors) * np.ones_like(vectors)
    weights *= agrees(weights * vectors) if elect else 1
    divisor = weights.sum(0) if parameters["normalize"] else 1
    return base + parameters["lambda"] * (weights * vectors).sum(0) / np.where(divisor, divisor, 1)


def trim(vectors, parameters):
    gammas = parameters.get("gamma", [0] * len(vectors))
    trimmed = np.stack([
        keep_ranks(vector, int(gamma * vector.size), int(density * vector.size))
        for vector, density, gamma in zip(vectors, parameters["density"], gammas, strict=True)
    ])  # fmt: skip
    ratios = [abs(before).sum() / abs(after).sum() for before, after in zip(vectors, trimmed, strict=True)]
    return trimmed * weigh(ratios, trimmed) if parameters["rescale"] else trimmed


def linear(base, models, parameters):
    return np.tensordot(parameters["weight"], models, 1) / (sum(parameters["weight"]) if parameters["normalize"] else 1)


def nuslerp(base, models, parameters):
    base, t = 0 if base is None else base, parameters["weight"][1] / sum(parameters["weight"])
    if parameters["nuslerp_flatten"]:
        return base + interpolate_arc(*(models - base), t)
    axis = 0 if parameters["nuslerp_row_wise"] else 1
    pairs = np.moveaxis(models - base, 2 - axis, 0)
    return base + np.stack([interpolate_arc(*pair, t) for pair in pairs], 1 - axis)


def multislerp(base, models, parameters):
    base, weights = 0 if base is None else base, np.array(parameters["weight"])
    return base + average_on_sphere(models - base, weights / weights.sum(), 1)


def sce(base, models, parameters):
    vectors = models - base
    vectors *= keep_ranks(vectors.var(0), 0, int(parameters["select_topk"] * base.size)) != 0
    weights = [np.square(vector).sum() for vector in vectors]
    votes = weigh(weights, vectors) * agrees(vectors)
    return base + (votes * vectors).sum(0) / np.where(votes.sum(0), votes.sum(0), 1)


def model_stock(base, models, parameters):
    axis, count = (1,) if parameters["filter_wise"] else (0, 1), len(models)
    units = [vector / np.sqrt(np.square(vector).sum(axis, keepdims=True)) for vector in models - base]
    cosine = np.mean([(units[i] * units[j]).sum(axis, keepdims=True) for i in range(count) for j in range(i)], 0)
    t = count * cosine / (1 + (count - 1) * cosine)
    return t * models.mean(0) + (1 - t) * base


def arcee_fusion(base, models, parameters):
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) + 1e-8 for x in (models[0], base))
    importance = abs(models[0] - base) * (p * np.log(p / q)).sum(1, keepdims=True)
    lower, median, upper = np.quantile(importance, [0.25, 0.5, 0.75], method="lower")
    return np.where(importance >= median + 1.5 * (upper - lower), models[0], base)


DETERMINISTIC = {
    "linear": linear,
    "passthrough": lambda base, models, p: models[0] * p["scale"][0],
    "slerp": lambda base, models, p: interpolate_arc(base, models[0], p["t"]),
    "nuslerp": nuslerp,
    "multislerp": multislerp,
    "karcher": lambda base, models, p: average_on_sphere(models, np.full(len(models), 1 / len(models)), 3),
    "task_arithmetic": lambda base, models, p: add_task_vectors(base, models - base, p),
    "ties": lambda base, models, p: add_task_vectors(base, trim(models - base, p), p, elect=True),
    "breadcrumbs": lambda base, models, p: add_task_vectors(base, trim(models - base, p), p),
    "breadcrumbs_ties": lambda base, models, p: add_task_vectors(base, trim(models - base, p), p, elect=True),
    "sce": sce,
    "model_stock": model_stock,
    "nearswap": lambda base, models, p: base + (models[0] - base).clip(-p["t"], p["t"]),
    "arcee_fusion": arcee_fusion,
}


def get_ranked_probabilities(vector, parameters):
    ranks = abs(vector).argsort(1).argsort(1) / (vector.shape[1] - 1)
    return parameters["density"][0] + parameters["epsilon"][0] * (2 * ranks - 1)


# Each random method's probabilities of keeping a value, and whether it elects signs.
RANDOM = {
    "dare_linear": (lambda vector, p: np.full(vector.shape, p["density"][0]), False),
    "dare_ties": (lambda vector, p: np.full(vector.shape, p["density"][0]), True),
    "della": (get_ranked_probabilities, True),
    "della_linear": (get_ranked_probabilities, False),
}
