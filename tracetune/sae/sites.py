"""The sites that an SAE can read, by their TransformerLens names."""

import re
from typing import cast

from tracetune.engine.branch import Site, SiteKind
from tracetune.errors import InputError

_KINDS = "resid_pre|resid_post|attn_out|mlp_out"


def site_named(name: str) -> Site:
    if not (match := re.fullmatch(rf"blocks\.(\d+)\.hook_({_KINDS})", name)):
        raise InputError(
            f"An SAE cannot attach at '{name}'. Name a site such as blocks.8.hook_mlp_out, "
            f"of the kind {_KINDS.replace('|', ', ')}."
        )
    return Site(cast(SiteKind, match[2]), int(match[1]))


def hook_name(site: Site) -> str:
    return f"blocks.{site.layer}.hook_{site.kind}"
