"""The stages that the notebooks take. They meet only in the run folder."""
