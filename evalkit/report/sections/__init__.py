"""A module for each section of the page, with its charts. report.page puts them in order."""
