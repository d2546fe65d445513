"""`python -m jax_tbe` prints the version and the back ends."""

import importlib.metadata

import jax

from jax_tbe import _native


def main() -> None:
    cuda = _native.BACK_ENDS.get("cuda")
    print(f"jax_tbe {importlib.metadata.version('jax_tbe')}, jax {jax.__version__}")
    print(f"cpu: loaded, {_native.cpu.INSTRUCTION_SET}")
    print(
        f"cuda: loaded, {cuda.BUILD}" if cuda else f"cuda: missing. {_native.why_missing('cuda')}"
    )
    print(f"JAX's devices: {', '.join(map(str, jax.local_devices()))}")
    if cuda and jax.default_backend() == "cpu":
        print('JAX itself sees no GPU. Its CUDA support comes from `pip install "jax[cuda13]"`.')


if __name__ == "__main__":
    main()
