from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="openrlhf_actor",
    version="0.1.0",
    description="The policy model for RL post-training of language models, with fused Triton kernels.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["openrlhf_actor", "openrlhf_actor.*"]),
    package_data={"openrlhf_actor": ["py.typed"]},
    python_requires=">=3.10",
    install_requires=[
        "accelerate>=1.15",
        "numpy>=1.26",
        "torch>=2.11",
        "transformers>=5.15,<6",
        "peft>=0.21",
        "psutil",
        "tqdm",
        "triton>=3.6; sys_platform == 'linux'",
        "liger-kernel>=0.8.7; sys_platform == 'linux'",
    ],
    extras_require={
        "deepspeed": ["deepspeed>=0.19.6"],
        "bitsandbytes": ["bitsandbytes>=0.50"],
        "fla": ["fla-core>=0.6.2"],
        "flash-attn": ["flash-attn>=2.7"],
    },
)
