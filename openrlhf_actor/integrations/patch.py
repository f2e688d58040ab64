"""Puts this package's Actor into an installed OpenRLHF, in memory."""

from ..checks import check_flag
from .drop_in import Actor, openrlhf_module, replace_actor
from .ray import follow_ray_init


def patch_openrlhf(*, trust_remote_code: bool = False) -> None:
    """Makes OpenRLHF build and recognise this package's Actor, here and in Ray workers. Call it before `ray.init`.

    OpenRLHF's modules may be imported before or after. Its critic and reward models are left as they are.
    """
    trust_remote_code = check_flag("trust_remote_code", trust_remote_code)
    if openrlhf_module().Actor is not Actor:
        follow_ray_init(trust_remote_code)
        replace_actor(trust_remote_code)
    elif Actor.trusts_remote_code != trust_remote_code:
        raise ValueError(
            f"trust_remote_code={trust_remote_code}, but OpenRLHF is already patched with {not trust_remote_code}; "
            "pass one value in every call."
        )
