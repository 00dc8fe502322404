"""The features that a TorchRec collection records for its tables, when it is live or saved whole."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ragbag.core.description import Feature
from ragbag.formats.checkpoint.entries import Entry, TableConfig
from ragbag.formats.checkpoint.pickles import Placeholder
from ragbag.formats.limits import allowance

# A collection's attribute that lists its tables' configs, and its child that holds the tables.
_COLLECTIONS = {"_embedding_bag_configs": "embedding_bags", "_embedding_configs": "embeddings"}


def table_configs(attributes: Mapping[str, Any]) -> dict[str, TableConfig]:
    """By the path of each table's module, below the module that has `attributes`."""
    found = {}
    for attribute, child in _COLLECTIONS.items():
        configs = attributes.get(attribute)
        for config in configs if isinstance(configs, list) else ():
            fields = config.attributes if isinstance(config, Placeholder) else getattr(config, "__dict__", {})
            name, features = fields.get("name"), fields.get("feature_names")
            allowance().visit(1 + (len(features) if isinstance(features, list) else 0))
            if isinstance(name, str) and isinstance(features, list):
                names = tuple(each for each in features if isinstance(each, str) and each)
                pooling = _pooling(fields.get("pooling")) if child == "embedding_bags" else "none"
                found[f"{child}.{name}"] = TableConfig(names, pooling)
    return found


def _pooling(member: Any) -> str | None:
    """Of the enum PoolingType, which Python pickles by name or by value. The two are the same."""
    name = member.args[-1] if isinstance(member, Placeholder) and member.args else getattr(member, "name", "")
    return name.lower() if name in ("SUM", "MEAN", "NONE") else None


def recorded_features(tables: Mapping[str, Entry]) -> dict[str, Feature]:
    """A feature of several tables is FEATURE@TABLE, as in TorchRec's results."""
    configs = {
        name: entry.owner.config for name, entry in tables.items() if entry.owner and entry.owner.config
    }
    uses = [
        (feature, table) for table, config in configs.items() for feature in dict.fromkeys(config.features)
    ]
    counts = Counter(feature for feature, _ in uses)
    short = Counter((feature, table.rpartition(".")[2]) for feature, table in uses)
    features = {}
    for feature, table in uses:
        name, ending = feature, table.rpartition(".")[2]
        if counts[feature] > 1 or feature in tables:
            name = f"{feature}@{ending if short[feature, ending] == 1 else table}"
        if feature != table and name not in tables:
            # Any other pooling is the table's, so an option that changes the table changes it too.
            pooling = "none" if configs[table].pooling == "none" else None
            features[name.encode(errors="backslashreplace").decode()] = Feature(table, pooling=pooling)
    return features
