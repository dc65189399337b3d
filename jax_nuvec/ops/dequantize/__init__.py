"""A quantised weight as floats. A product that reads them may decode the weight itself."""
