"""The half of a task that only training needs. The module NAME defines the `TASK` of the head NAME."""
