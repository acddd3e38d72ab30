// Package dist tests what `make dist` and `make install` produce, by going through the manual with
// each. It installs only below a private node's directory.
package dist
