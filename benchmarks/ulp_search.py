"""How near the search comes to the largest errors known: `python -m benchmarks.ulp_search`.

The figures are from Gladman, Innocente, Mather and Zimmermann, "Accuracy of Mathematical Functions", for the rows that
Triton 3.6's libdevice reproduces. The search is given none of their inputs.
"""

import argparse

from verify.functions.plan import plan, run_unit
from verify.run import Context

FLOAT64 = {
    "acos": 1.53,
    "asin": 1.99,
    "atan": 1.77,
    "cbrt": 0.501,
    "cosh": 1.4,
    "cospi": 1.52,
    "erf": 1.5,
    "erfc": 4.51,
    "exp": 0.928,
    "exp10": 1.11,
    "exp2": 0.948,
    "expm1": 1.18,
    "log": 0.564,
    "log10": 1.43,
    "log1p": 1.5,
    "log2": 1.31,
    "sinh": 1.51,
    "sinpi": 1.52,
    "sqrt": 0.5,
    "tanh": 1.48,
}
PUBLISHED = {
    **{f"{name}(float64)": figure for name, figure in FLOAT64.items()},
    "atan2(float32,float32)": 2.18,
    "atan2(float64,float64)": 1.77,
    "hypot(float64,float64)": 1.89,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    shares = []
    for label, published in PUBLISHED.items():
        (unit,) = plan(names=[label], **vars(options))
        (result,) = run_unit(Context(), **unit.arguments)
        shares.append((result.max_ulp or 0) / published)
        print(
            f"{label:24} {result.verdict:6} found {result.max_ulp:.3f} of {published:<5} {shares[-1]:6.1%}", flush=True
        )
    print(f"{sum(share >= 0.9 for share in shares)} of {len(shares)} reach 90%; the lowest reaches {min(shares):.1%}")


if __name__ == "__main__":
    main()
