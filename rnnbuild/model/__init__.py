"""The model without any framework: its configuration, preprocessing tables and heads."""
