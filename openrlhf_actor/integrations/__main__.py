"""Runs one of OpenRLHF's scripts with this package's Actor.

deepspeed --module openrlhf_actor.integrations openrlhf.cli.train_sft ...
python -m openrlhf_actor.integrations openrlhf.cli.train_ppo_ray ...
"""

import argparse
import runpy
import sys

from .patch import patch_openrlhf


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m openrlhf_actor.integrations",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="let the models run a checkpoint's own code")
    parser.add_argument("--value-models", action="store_true", help="replace the critic and the reward model too")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher puts it first
    parser.add_argument("module", help="such as openrlhf.cli.train_sft")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on unchanged")
    args = parser.parse_args()
    patch_openrlhf(trust_remote_code=args.trust_remote_code, value_models=args.value_models)
    sys.argv[1:] = [*([] if args.local_rank is None else [f"--local_rank={args.local_rank}"]), *args.arguments]
    runpy.run_module(args.module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
