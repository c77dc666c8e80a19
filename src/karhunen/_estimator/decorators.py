"""Decorators of an estimator's public methods, so that each receives plain rows (n, d)."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from sklearn import get_config

from karhunen._backend import (
    HOST,
    Array,
    disable_torch_tracing,
    get_backend,
    is_array,
    is_dask,
    is_jax,
    to_jax,
    to_native_array,
)
from karhunen._data.inputs import as_rows, flatten_leading_axes, move_result_to_host, reshape_array
from karhunen._estimator.transfer import make_shallow_copy
from karhunen._execution.budget import get_memory_budget
from karhunen._schema import DeviceArray, get_fields

type Method = Callable[..., Any]

_FIT_METHODS = {"fit", "fit_covariance", "fit_transform", "partial_fit"}


def model_method[F: Method](method: F) -> F:
    """Run a public method or property on the model's device, outside JAX and `torch.compile`."""
    return cast("F", disable_torch_tracing(_add_device_scope(method)))


def row_wise_method[F: Method](method: F) -> F:
    """Make a `model_method` that maps each row of X independently accept X of shape (..., d)."""
    return cast("F", model_method(_add_batch_support(method)))


def differentiable_method[F: Method](method: F) -> F:
    """Make a `row_wise_method` whose result has a gradient with respect to X."""
    return cast("F", row_wise_method(_add_gradient_support(method)))


def support_set_output[F: Method](method: F) -> F:
    """Copy the result to the host if `set_output` asks for a frame."""

    @wraps(method)
    def call_and_move_to_host(self: Any, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        output_format = getattr(self, "_sklearn_output_config", {}).get("transform")
        if (output_format or get_config()["transform_output"]) == "default":
            return result
        if isinstance(result, tuple):  # Only the first of a pair becomes a frame.
            return move_result_to_host(result[0]), *result[1:]
        return move_result_to_host(result)

    return cast("F", disable_torch_tracing(call_and_move_to_host))


def _add_gradient_support(method: Method) -> Method:
    """Make the result differentiable in X, if X's library is recording it."""

    @wraps(method)
    def call_with_gradient(self: Any, X: Any, *arguments: Any, **options: Any) -> Any:
        if not is_array(X) or is_dask(X) or not (backend := get_backend(X)).requires_gradient(X):
            return method(self, X, *arguments, **options)
        result = method(self, X, *arguments, **options)
        model = make_shallow_copy(self)  # It may be fitted again before the backward pass.

        def recompute_rows(part: Array) -> Array:
            if not model._is_differentiable:
                raise RuntimeError(
                    f"{type(model).__name__}.{method.__name__} has no gradient. "
                    "Pass X.detach(), or use a linear or kernel model."
                )
            rows = as_rows(part)
            rows.column_names = model._columns
            return method(model, rows)

        first, *others = result if isinstance(result, tuple) else (result,)
        available_bytes = get_memory_budget(backend).workspace
        first = backend.attach_gradient(X, first, recompute_rows, available_bytes)
        return (first, *others) if others else first

    return call_with_gradient


def _add_batch_support(method: Method) -> Method:
    """Take X (..., d), and give the result the same leading axes."""

    @wraps(method)
    def call_flattened(self: Any, X: Any, *arguments: Any, **options: Any) -> Any:
        X, leading = flatten_leading_axes(X)
        result = method(self, X, *arguments, **options)
        if leading is None:
            return result

        def restore_axes(x: Any) -> Any:
            return reshape_array(x, (*leading, *x.shape[1:]))

        if isinstance(result, tuple):
            return tuple(map(restore_axes, result))
        return restore_axes(result)

    return call_flattened


def _add_device_scope(method: Method) -> Method:
    """Run with the fitted model's device as the current one, and on no array of JAX's."""

    @wraps(method)
    def call_on_device(self: Any, *arguments: Any, **options: Any) -> Any:
        X = arguments[0] if arguments else options.get("X")
        with getattr(self, "_backend", HOST).enter_device():
            if self._shows_jax or is_jax(X):
                return _call_with_jax(method, self, X, arguments, options)
            return method(self, *arguments, **options)

    return call_on_device


def _call_with_jax(
    method: Method, model: Any, X: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Run on a copy of the model that has its backend's own arrays.

    A result has the library of X, or that of the fitted arrays if the method takes no data.
    """
    native_model = make_shallow_copy(model)
    vars(native_model).pop("_shows_jax", None)
    for name in _list_public_arrays(model):
        if is_jax(value := vars(model)[name]):
            vars(native_model)[name] = to_native_array(value)
    arguments = tuple(to_native_array(x) if is_jax(x) else x for x in arguments)
    options = {name: to_native_array(x) if is_jax(x) else x for name, x in options.items()}
    result = method(native_model, *arguments, **options)
    is_fit = method.__name__ in _FIT_METHODS
    if is_fit or native_model._pending is not model._pending:
        exposes_jax = is_jax(X) if is_fit else model._shows_jax
        model.__dict__ = vars(native_model)
        if exposes_jax:
            convert_attributes_to_jax(model)
    if result is native_model:
        return model
    takes_data = hasattr(X, "shape") or isinstance(X, list)
    return to_jax(result) if is_jax(X) or not takes_data else result


def convert_attributes_to_jax(model: Any) -> None:
    """Turn the model's public arrays into JAX's."""
    converted = {name: to_jax(vars(model)[name]) for name in _list_public_arrays(model)}
    vars(model).update(converted, _shows_jax=True)


def _list_public_arrays(model: Any) -> list[str]:
    return [
        name
        for name, field in get_fields(type(model)).items()
        if isinstance(field, DeviceArray) and name.endswith("_") and name in vars(model)
    ]
