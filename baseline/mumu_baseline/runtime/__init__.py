"""The inference code. Submissions carry a copy named `unified_runtime`, so all its imports are relative."""
