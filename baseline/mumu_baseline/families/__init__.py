"""The half of a model that only training needs. The module NAME defines the family NAME's `FAMILY`."""
