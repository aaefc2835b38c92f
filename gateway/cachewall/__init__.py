"""A multi-tenant gateway for LLM APIs. The public interface is the command; these modules are internal."""
