"""The same training program on one device, many devices or many hosts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxkv import retrieval
from jaxkv.autodiff import SparseOption
from jaxkv.batches import explaining_gaps
from jaxkv.core import (
    NON_NEGATIVE,
    POSITIVE,
    AnyArray,
    HeldInterrupt,
    KVStoreError,
    PathLike,
    PyTree,
    check_number,
    shapes_by_name,
)
from jaxkv.distributed import meshes
from jaxkv.io.exports import Model, Since, export_together
from jaxkv.kernels.core import called_to_explain
from jaxkv.keys import Vocabularies, Vocabulary
from jaxkv.optim.step import NO_STACKS, Stacks, stacks_in
from jaxkv.optim.wrappers import DynamicLossScale, without_declaration
from jaxkv.store import KVStore, KVStoreBase
from jaxkv.tables import Table, Transfer
from jaxkv.tables.mesh import Layouts

from . import fit as fitting
from ._abstract import abstract, as_maker, refuse_abstract
from ._adoption import Adopter
from ._given_gradients import check_gradients, gradient_trees
from ._inspection import Inspector
from ._planner import Planner
from ._reading import Reader
from ._runner import StepRunner
from ._store_choice import (
    checked_cache,
    checked_offload,
    choose_reducer,
    choose_store,
    choose_workers,
    is_custom,
)
from .state import Lineage, Skeleton, TrainState, knowing_stacks
from .step import Objective, TrainingStep


class Trainer:
    """Trains `loss_fn(params, batch)` on any number of devices, with the result of one.

    The loss sees the whole batch, of which each `"dist_sync"` worker passes an equal part. Only
    with compression or a custom store does it see one device's part, and those gradients are
    averaged; with `"dist_async"`, each worker's batch is a step of its own. A step whose loss or
    gradient is not finite changes nothing but a dynamic loss scale and the random key.

    Args:
        loss_fn: Returns the loss, or with `has_aux` a pair of it and a dict of further metrics.
            None suits a trainer that is only given gradients.
        optimizer: Any optax transformation that suits the gradients.
        kvstore: A name as for `create`, a store with no keys, or None. On one device, the names
            `"local"` and `"device"` create no store.
        update_on_kvstore: Whether the store holds the weights and the optimizer, or only reduces.
            None means True for a built-in store until a gradient is sparse, and otherwise False.
        devices: This worker's devices; all local ones by default. `"dist_async"` uses the first.
        shard: True splits each table that has a sparse gradient, and its optimizer state, over
            the devices by rows. A pytree prefix of booleans picks the tables.
        sparse: As in `jaxkv.grad`.
        has_aux: Whether `loss_fn` also returns a dict.
        loss_scale: The loss scale to start from, for float16.
        pack: Whether to store narrow rows side by side in rows of 128, which keeps a TPU from
            copying the table. None does so on a TPU, for each large leaf with a sparse gradient.
            True does so on any platform, and a pytree prefix of booleans picks the tables.
        vocabularies: A `Vocabulary` for each column of a batch that holds raw ids, or for a tuple
            of columns that share one. The loss sees their rows, and a row that a key gets starts
            afresh in each of the vocabulary's tables. The metrics gain
            `"user/rows_in_use"`, `"user/admitted"`, `"user/evicted"` and `"user/refused"`, for the
            first column's name.
        offload: True keeps each table that has a sparse gradient, and its optimizer state, in the
            host's memory. A folder keeps them in files there, as scratch space. Only a batch's
            rows go to the devices.
        cache: With `offload`, the share of each large table's rows to keep on the devices, with
            their optimizer state. An integer is a number of rows. Only rows that enter or leave
            it are moved, and the metrics gain `"cache/hit_rate"`.

    Examples:
        >>> import jaxkv
        >>> trainer = Trainer(lambda table, ids: table[ids].sum(), jaxkv.sgd(1.0))
        >>> state, metrics = trainer.step(trainer.init(np.zeros(3)), np.array([0, 2, 2]))
        >>> trainer.params(state).tolist()
        [-1.0, 0.0, -2.0]
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any] | None,
        optimizer: optax.GradientTransformation,
        kvstore: str | KVStoreBase | None = "device",
        update_on_kvstore: bool | None = None,
        devices: Sequence[jax.Device] | None = None,
        shard: PyTree = False,
        sparse: SparseOption = "auto",
        has_aux: bool = False,
        *,
        loss_scale: DynamicLossScale | None = None,
        pack: PyTree = None,
        vocabularies: Mapping[Any, Vocabulary] | None = None,
        offload: bool | PathLike = False,
        cache: float | None = None,
    ) -> None:
        if not (loss_fn is None or callable(loss_fn)):
            raise TypeError(f"loss_fn must be a function of (params, batch), but got {loss_fn!r}.")
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(f"optimizer must be like `jaxkv.adam(1e-3)`, but got {optimizer!r}.")
        if not isinstance(loss_scale, DynamicLossScale | None):
            raise TypeError(f"loss_scale must be a jaxkv.DynamicLossScale, but got {loss_scale!r}.")
        self._declared_stacks: Callable[[PyTree], Stacks] = lambda params: NO_STACKS
        # A custom store that updates is handed the optimizer as it is.
        if not (update_on_kvstore and isinstance(kvstore, KVStoreBase) and is_custom(kvstore)):
            optimizer, self._declared_stacks = without_declaration(optimizer)
        is_sharded = any(jax.tree.leaves(shard))
        offload = checked_offload(offload, kvstore, update_on_kvstore, is_sharded, pack)
        kvstore, cache = None if offload else kvstore, checked_cache(cache, offload)
        store = choose_store(kvstore, update_on_kvstore, devices, optimizer, is_sharded)
        self._vocabularies = _checked_vocabularies(vocabularies, store)
        self._workers = workers = choose_workers(store, devices)
        self._store, self._loss_scale, self._mesh = store, loss_scale, workers.mesh
        self._reducer = reducer = choose_reducer(store, bool(update_on_kvstore), self._mesh)
        layouts = Layouts(self._mesh, shard, _checked_pack(pack, store))
        self._planner = Planner(
            optimizer, store, update_on_kvstore, layouts, workers, reducer, offload, cache
        )
        part = workers.group.rank if self._planner.has_servers and workers.group.size > 1 else None
        objective = Objective(loss_fn, has_aux, sparse, self._mesh, part)
        self._step = TrainingStep(objective, reducer, workers.run)
        self._inspector = Inspector(objective, self._planner, reducer.takes_parts())
        self._adopter = Adopter(workers, is_custom(store))
        helpers = self._step, self._planner, self._inspector, self._adopter
        self._runner = StepRunner(*helpers, bool(self._vocabularies))
        self._settings = {
            "the optimizer": optimizer,
            "the compression": (reducer.compression, sorted(reducer.uncompressed)),
            "shard": shard,
            "pack": pack,
            "sparse": sparse,
            "the vocabularies": repr(self._vocabularies),
        }

    @property
    def kvstore(self) -> KVStoreBase | None:
        """The store that `init` starts from, or None if there is none."""
        return self._store

    @property
    def update_on_kvstore(self) -> bool | None:
        """Whether the store holds the weights and the optimizer, or None if there is no store."""
        return None if self._store is None else self._planner.updates_on_store

    def init(
        self, params: PyTree, *, key: jax.Array | None = None, model_state: PyTree = None
    ) -> TrainState:
        """Returns the first state. The arguments are copied, and stay valid.

        Args:
            params: The parameters, or a function of no arguments that makes them. The function
                is compiled, and each device makes only its own part of a sharded table.
            key: If given, `loss_fn` is called with a fresh `key=` at each step.
            model_state: If given, `loss_fn` is called with `model_state=`, and returns the next
                one under that name in its dict.
        """
        refuse_abstract(params)
        first = self._workers.start(self._settings, params, self._small(key, model_state))
        return self._declared(self._planner.first_state(*first, self._adopter.succession()))

    def template(
        self, params: PyTree, *, key: jax.Array | None = None, model_state: PyTree = None
    ) -> TrainState:
        """The state that `init` would return, of `jax.ShapeDtypeStruct`s. Nothing is allocated.

        It serves as `like=` for `jaxkv.restore`, and as the state for `lower`. The arguments are
        those of `init`, and may be abstract. Servers and a custom store restore into what they
        hold, so with those this is `init`.
        """
        params = as_maker(params)
        if self._planner.has_servers or is_custom(self._store) or isinstance(params, Table):
            return self.init(params, key=key, model_state=model_state)
        return self._declared(self._planner.template(params, self._small(key, model_state)))

    @meshes.outside_explicit_mesh()
    def lower(self, state: TrainState, batch: PyTree) -> jax.stages.Lowered:
        """The program that `step` runs on a usual batch of these shapes, for `jaxkv.audit`.

        Nothing is run, and `state` stays valid. Both arguments may be abstract.
        """
        state = self._runner.checked(state, may_be_abstract=True)
        if is_custom(self._store) or not state.table.in_program:
            raise KVStoreError(
                "With servers, `offload` or a custom store a step is not one program, so it cannot "
                "be lowered. Lower a trainer without them to see the cost of the loss."
            )
        batch = self._workers.abstract(state.with_keys(batch))
        state = self._inspector.as_after_start(abstract(state), batch)

        def lowered(state: TrainState) -> jax.stages.Lowered:
            state = self._planner.planned(state, self._step.gradient_types, batch)
            return self._workers.trace(*self._step.usual(state.table, state.progress, batch))[1]

        return knowing_stacks(lowered, state, lambda own, new: own.with_stacks(new, Transfer.NONE))

    @meshes.outside_explicit_mesh()
    def _lower_each(self, state: TrainState, batch: PyTree) -> None:
        """Lowers all the programs of a step, for `explain_kernels`."""
        state = self._runner.checked(state, may_be_abstract=True)
        if not state.table.is_offloaded:
            self.lower(state, batch)
            return
        batch = self._workers.abstract(state.with_keys(batch))
        state = self._inspector.as_after_start(abstract(state), batch)

        def lower(state: TrainState) -> None:
            state = self._planner.planned(state, self._step.gradient_types, batch)
            self._step.lower_offloaded(state.table, state.progress, batch)

        knowing_stacks(lower, state, lambda own, new: own.with_stacks(new, Transfer.NONE))

    @meshes.outside_explicit_mesh()
    def step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, PyTree]]:
        """Takes one step, and consumes `state`.

        In one process it returns as soon as the step has been started. With other workers, servers
        or a custom store, it waits for the step's gradients, since they pass through the host or
        could otherwise wait for a lost worker for ever. With sharded tables, it first waits for
        a count of the batch's ids.

        Args:
            state: The state. If this call raises, `recover` gives the one to go on with.
            batch: A tree of columns, or a table of pandas, polars or Arrow, which becomes a dict.
                A column is an array, a series, or a list of numbers, strings or lists.

        Returns:
            The next state, and metrics: `"loss"`, `"skipped"`, the entries of `loss_fn`'s dict,
            and `"loss_scale"` if there is one.
        """
        with HeldInterrupt(lambda: state.is_untouched):
            checked = self._runner.checked(state)
            return self._runner.on_batch(checked, checked.with_keys(batch))

    def recover(self, state: TrainState) -> TrainState:
        """The newest state that came of one that is used up, as after Ctrl-C. Any other as it is.

        Ctrl-C waits for the present step, so this is the last whole state, and its `step` says how
        far training has come.
        """
        newest = state
        if isinstance(state, TrainState) and (newest := state.newest()).is_lost:
            raise ValueError(
                "No whole state has come of this one: a running step failed, or a copy of it was "
                "stepped. Restore a checkpoint, or start again with `init`."
            )
        return self._runner.checked(newest)

    @meshes.outside_explicit_mesh()
    def fit(
        self,
        state: TrainState,
        batches: Iterable[PyTree],
        *,
        steps: int | None = None,
        progress: bool = True,
        evaluate: Callable[[TrainState], PyTree] | None = None,
        evaluate_every: int | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        callbacks: Iterable[
            fitting.Callback | Callable[[int, dict[str, PyTree]], bool | None]
        ] = (),
    ) -> tuple[TrainState, dict[str, PyTree]]:
        """Takes a step on each batch, and consumes `state`.

        Ctrl-C ends it after the present step, saves if there is a checkpoint, and raises
        `KeyboardInterrupt`. That and any other exception carry the last good state as `.state`, and
        the metrics as `.history`. Intervals count the batches of this call. It warns of steps that
        are skipped or dropped, unless a loss scale is only finding its size, and of gradients that
        are left accumulated at the end.

        Args:
            state: The state to start from.
            batches: Any iterable of batches.
            steps: The most batches to consume, those before a resume included.
            progress: Whether to show a progress bar.
            evaluate: A function from a state to a number or a dict of them, called at the end.
            evaluate_every: Also evaluate at this interval.
            checkpoint: A path or URL at which to `save` the state at the end. SIGTERM then saves
                after the present step, and goes on to do what it would have done. A checkpoint
                that is there already is refused, unless `state` came of it.
            checkpoint_every: Also save at this interval, over the previous checkpoint.
            resume: Go on from the checkpoint, if there is one, past the batches that had been
                consumed. Pass all the batches again. An iterator with `get_state` and `set_state`
                is set to its saved position. Any other is read up to there, and must give the
                batches that were trained on. A state that was restored from a finished call may
                be given new ones.
            overwrite: Whether to replace another run's `checkpoint`, or its `best` state.
            callbacks: Each is a `Callback`, or a function that serves as one's `on_step`.

        Returns:
            The last state, and a dict with a NumPy array for each metric, over the steps that
            were taken now. With `evaluate`, its `"evaluation"` is such a dict too: `"step"`, and
            the function's entries or its `"value"`.
        """
        tasks = evaluate, evaluate_every, checkpoint, checkpoint_every
        options = fitting.FitOptions(steps, progress, *tasks, resume, overwrite, callbacks)
        state, workers = self._adopter.with_run(self._runner.checked(state)), self._workers
        stepper = fitting.Stepper(
            self._runner.reader, self._runner.on_batch, workers.group, workers.requests()
        )
        return fitting.fit(stepper, state, batches, options)

    @meshes.outside_explicit_mesh()
    def apply_gradients(
        self, state: TrainState, grads: PyTree, batch_size: float | AnyArray = 1
    ) -> TrainState:
        """Steps on gradients computed elsewhere, and consumes `state`.

        Args:
            state: The state. Its `step` does not rise if a gradient is not finite.
            grads: A tree like the parameters, or a list with one for each device, which are
                summed. None leaves a parameter as it is.
            batch_size: What the sum is divided by, after any compression. Each tree of a list is
                compressed by itself, unless there is only one device.
        """
        check_number("batch_size", batch_size, POSITIVE)
        state = self._runner.checked(state)
        trees = gradient_trees(grads, state.skeleton)
        check_gradients(trees[0], state.types)
        divisor = np.float32(batch_size)
        capacities = self._workers.capacities(trees, divisor, state.step)
        parts = self._reducer.given(trees, divisor, capacities)
        with HeldInterrupt(lambda: state.is_untouched):
            return self._runner.on_gradients(state, parts, stacks_in(trees[0]))

    @called_to_explain
    @meshes.outside_explicit_mesh()
    def apply(
        self, fn: Callable[[PyTree, PyTree], PyTree], state: TrainState, batch: PyTree
    ) -> PyTree:
        """Returns `fn(params, batch)`, compiled, reading only the rows that it looks up."""
        state = self._runner.checked(state)
        given = state.with_keys(batch, needs_all=False)
        batch = self._workers.place(given, "apply after step {last}", state.step)
        with explaining_gaps(given):
            self._inspector.before_call(fn, state, given, batch)
        return self._workers.local(self._step.call(fn, state.table, state.progress, batch))

    def params(self, state: TrainState) -> PyTree:
        """A copy of the parameters, which stays valid after later steps.

        What is sharded or on servers may fit on no device, so it comes as NumPy arrays.
        """
        weights = self._runner.checked(state).table.weights()
        return state.skeleton.fill(state.skeleton.flat.as_stacks(self._workers.local(weights)))

    @meshes.outside_explicit_mesh()
    def export(
        self,
        path: PathLike,
        state: TrainState,
        quantize: str | None = None,
        *,
        since: Since = None,
        tables: PyTree = None,
    ) -> None:
        """Writes the up-to-date weights, the vocabularies and the model state, for `jaxkv.load`.

        No table is gathered in one place, and `state` stays valid. The arguments are those of
        `jaxkv.export`. What has had a sparse gradient in this run is a table too.
        """
        params = Reader(self._runner.checked(state), self._step, self._workers, "export").params()
        known = state.sparse.names | self._step.sparse, state.keyed
        model = Model(params, state.vocabularies, state.model_state, *known, is_trainers=True)
        export_together(path, self._workers.lockstep, model, quantize, tables, since)

    @meshes.outside_explicit_mesh()
    def top_k(
        self,
        state: TrainState,
        queries: Any,
        table: str,
        k: int = 10,
        candidates: Any = None,
        exclude: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `ExportedModel.top_k`, on the up-to-date weights. No table is gathered in one place.

        `"dist_sync"` workers all make this call, and each gets the answers to its own queries.
        """
        reader = Reader(self._runner.checked(state), self._step, self._workers, "top_k")
        request = queries, k, candidates, exclude
        return retrieval.top_k(*reader.searched(table), *request, self._workers.lockstep)

    def set_params(self, state: TrainState, params: PyTree) -> TrainState:
        """Returns `state` with a copy of other parameters, and its optimizer state as it was.

        Servers hold one set of weights, so with `"dist_async"` the old state has the new ones too.
        """
        table = self._reachable("set_params", state).table
        weights = self._workers.agreed("set_params", "params", Skeleton.strip(params)[1])
        if (found := shapes_by_name(weights)) != (expected := shapes_by_name(state.types)):
            raise ValueError(f"Expected parameters of the shapes {expected}, but got {found}.")
        weights = state.skeleton.flat.as_tables(weights)
        with HeldInterrupt(lambda: state.is_untouched):
            following = state.replace(table=table.with_weights(weights))
            state.succession.pass_to(following)
        return following

    def set_learning_rate(self, state: TrainState, learning_rate: float) -> TrainState:
        """Returns `state` with another rate. Nothing is compiled again.

        The rate must be part of the state: make the optimizer with `optax.inject_hyperparams`.
        """
        check_number("learning_rate", learning_rate, NON_NEGATIVE)
        state = self._adopter.with_edits(self._reachable("set_learning_rate", state))
        self._workers.agree_on("set_learning_rate", {"the rate": repr(float(learning_rate))})
        state = state.replace(table=state.table.with_learning_rate(learning_rate))
        state.succession.pass_to(state)
        return state

    def _declared(self, state: TrainState) -> TrainState:
        """Gives a first state the stacks that the optimizer declares with `jaxkv.stacked`."""
        return state.with_stacks(self._declared_stacks(state.types), Transfer.MOVE)

    def _small(self, key: jax.Array | None, model_state: PyTree) -> dict[str, PyTree]:
        """The first values of all but the table."""
        _check_key(key)
        own = {"loss_scale": self._loss_scale, "vocabularies": self._vocabularies}
        own["run"] = Lineage.new().array()
        return {"step": np.int32(0), "model_state": model_state, "key": key, **own}

    def _reachable(self, call: str, state: TrainState) -> TrainState:
        if is_custom(self._store) and self.update_on_kvstore:
            raise KVStoreError(
                f"{call} cannot reach what a custom store holds. Use update_on_kvstore=False."
            )
        return self._runner.checked(state)


def _checked_vocabularies(given: Any, store: KVStoreBase | None) -> Vocabularies | None:
    if given is None or given == {}:
        return None
    if is_custom(store) or (isinstance(store, KVStore) and store.num_servers):
        raise KVStoreError(
            'Vocabularies need all workers to give a key the same row, which "dist_async" and a '
            'custom store cannot ensure. Use "dist_sync", or map the ids with `jaxkv.hash_ids`.'
        )
    return Vocabularies.checked(given)


def _checked_pack(pack: PyTree, store: KVStoreBase | None) -> PyTree:
    if not is_custom(store):
        return pack
    if any(jax.tree.leaves(pack)):
        raise KVStoreError("A custom store is handed whole tables, so it needs pack=False.")
    return False


def _check_key(key: jax.Array | None) -> None:
    if key is None:
        return
    try:
        jax.eval_shape(jax.random.fold_in, key, 0)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be like `jax.random.key(0)`, but got {key!r}.") from error
