"""The settings under which a scheme accepts a channel that has gains only to one server."""

SINGLE_SITE_SETTINGS = {"ris": {"elements": 0}, "hierarchical": {"cells": 1}}
