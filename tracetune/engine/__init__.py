"""Branches off a shared prefix, with edits and readings. Nothing else registers a hook."""
