"""Ranks each user's MovieLens movies with Keras, by the rating that a model predicts.

Delete the line that calls `jaxkv.keras.sparse`, and this is a plain Keras program. It then reaches
the same result, but each of its steps costs the whole tables.
"""

import os

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads this when it is imported.

import keras
import numpy as np
from movielens_model import HIGHEST_RATING, LOWEST_RATING, Dataset, Ratings, load_dataset

import jaxkv

WIDTH, BATCH_SIZE, EPOCHS = 64, 2048, 20


def make_model(dataset: Dataset) -> keras.Model:
    """The mean rating, plus two biases and the product of the user's and the movie's factors."""
    inputs = {name: keras.Input((), dtype="int32", name=name) for name in ("user", "movie")}
    factors, biases = [], []
    for name, rows in ("user", dataset.num_users), ("movie", dataset.num_movies):
        # An activity regularizer covers the rows that a batch reads, and not the whole table.
        table = keras.layers.Embedding(
            rows, WIDTH, activity_regularizer=keras.regularizers.L2(0.08)
        )
        factors.append(table(inputs[name]))
        biases.append(keras.layers.Embedding(rows, 1, "zeros")(inputs[name]))
    score = keras.layers.Add()([keras.layers.Dot(axes=1)(factors), *biases])
    return keras.Model(inputs, score + float(dataset.train["rating"].mean()))


def features(ratings: Ratings) -> Ratings:
    return {"user": ratings["user"], "movie": ratings["movie"]}


def ordered_share(ratings: Ratings, scores: np.ndarray) -> float:
    """Of the pairs of movies that one user rated differently, the share that is ranked as rated."""
    right = total = 0
    for user in np.unique(ratings["user"]):
        stars, own = (column[ratings["user"] == user] for column in (ratings["rating"], scores))
        is_better = stars[:, None] > stars[None]
        right, total = (
            right + np.sum(is_better & (own[:, None] > own[None])),
            total + is_better.sum(),
        )
    return right / total


def main() -> None:
    keras.utils.set_random_seed(0)
    dataset = load_dataset()
    model = make_model(dataset)
    model = jaxkv.keras.sparse(model)
    # A mean over the batch makes each row's gradient small, so the accumulator starts small too.
    optimizer = keras.optimizers.Adagrad(0.05, initial_accumulator_value=1e-6, epsilon=1e-10)
    model.compile(optimizer, loss="mse")
    model.fit(features(dataset.train), dataset.train["rating"], BATCH_SIZE, EPOCHS, verbose=2)

    held_out = dataset.held_out
    scores = model.predict(features(held_out), BATCH_SIZE, verbose=0)[:, 0]
    errors = np.clip(scores, LOWEST_RATING, HIGHEST_RATING) - held_out["rating"]
    print(f"Held-out RMSE: {np.sqrt(np.mean(errors**2)):.4f}")
    print(f"Held-out pairs in the right order: {ordered_share(held_out, scores):.4f}")


if __name__ == "__main__":
    main()
