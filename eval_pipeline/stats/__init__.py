"""Pure statistics: values in, values out."""
