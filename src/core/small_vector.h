// A vector of bounded length that never allocates: a call's shapes are built and dropped in nanoseconds.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <stdexcept>

namespace ridgeline {

template <class T, int kCapacity>
class SmallVector {
 public:
  // Unused items stay uninitialised, and only the used ones are copied.
  SmallVector() {}  // NOLINT(modernize-use-equals-default)
  SmallVector(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    size_ = other.size_;
    for (int i = 0; i < size_; ++i) items_[i] = other.items_[i];
    return *this;
  }
  ~SmallVector() = default;

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return items_.data(); }
  T* end() { return begin() + size_; }
  const T* begin() const { return items_.data(); }
  const T* end() const { return begin() + size_; }
  T& operator[](int index) { return items_[index]; }
  const T& operator[](int index) const { return items_[index]; }
  T& back() { return items_[size_ - 1]; }
  const T& back() const { return items_[size_ - 1]; }

  void push_back(const T& item) {
    if (size_ == kCapacity) throw std::length_error("SmallVector is full");
    items_[size_++] = item;
  }
  void insert(int index, const T& item) {
    push_back(item);
    std::rotate(begin() + index, end() - 1, end());
  }
  T remove(int index) {
    const T item = items_[index];
    std::copy(begin() + index + 1, end(), begin() + index);
    --size_;
    return item;
  }

  bool operator==(const SmallVector& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  int size_ = 0;
  std::array<T, kCapacity> items_;
};

}  // namespace ridgeline
