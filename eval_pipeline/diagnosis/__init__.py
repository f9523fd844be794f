"""Why a score fell: which commit, or which cause outside the repository."""
