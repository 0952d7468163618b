//! JUnit, TRX and TAP files, read into one model.
