"""Files and batches on an account that tenants share: their routes, and the following of batches to their end."""
